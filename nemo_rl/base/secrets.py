"""Keeping the values of secret environment variables out of what a run writes and prints."""

import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from nemo_rl.errors import UserError

# The run itself logs in with these. The code of an episode does not get them unless the user names them.
RUN_CREDENTIALS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "RAY_AUTH_TOKEN")
# A shorter value, such as the EMPTY that local servers take as their key, would match ordinary text.
SHORTEST_SECRET = 8
_SECRET_NAME = re.compile(r"(?i)SECRET|PASSW|(?:API|ACCESS|PRIVATE)_?KEY|(?:^|_)TOKEN(?:_|$)")
# Such a name may as well be a setting, as in INPUT_KEY=question, so its value must also look generated.
_DOUBTFUL_NAME = re.compile(r"(?i)(?:KEY|TOKEN)$|(?:^|_)(?:KEY|AUTH|PASS|PAT|CREDENTIALS?)(?:_|$)")
_WORDS = re.compile(r"[A-Za-z]{1,15}(?:[ _./-][A-Za-z]{1,15})*")
# Where a secret is kept, and a tokenizer's special token such as <|im_end|>, are no secrets.
_PLACE_NAME, _SPECIAL_TOKEN = re.compile(r"(?i)_(?:PATH|FILE|DIR|SOCK)$"), re.compile(r"<.*>|\[.*\]")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:]*:[^/\s]+@")
_PLACEHOLDER = re.compile(r"<redacted:(\w+)>")


def redacted(value: Any) -> Any:
    """A copy of text, or of lists and dicts, with `<redacted:NAME>` in place of each secret variable's value.

    The keys of dicts stay as they are.
    """
    variables = sorted(os.environ.items(), reverse=True)
    names = {text.strip(): name for name, text in variables if _is_secret(name, text.strip())}
    if not names:
        return value
    # The longest comes first, as one secret may begin with another.
    secrets = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    return _map_text(value, lambda text: secrets.sub(lambda match: f"<redacted:{names[match[0]]}>", text))


def with_secrets(config: Any) -> Any:
    """Undo `redacted`, so that a run's stored config can be used again."""

    def value_of(placeholder: re.Match[str]) -> str:
        if (name := placeholder[1]) not in os.environ:
            raise UserError(f"The config has {placeholder[0]} in place of a secret. Set the variable {name}.")
        return os.environ[name].strip()

    return _map_text(config, lambda text: _PLACEHOLDER.sub(value_of, text))


@lru_cache(maxsize=4096)
def _is_secret(name: str, value: str) -> bool:
    if len(value) < SHORTEST_SECRET or _PLACE_NAME.search(name) or _SPECIAL_TOKEN.fullmatch(value):
        return False
    if _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value):
        return True
    return bool(_DOUBTFUL_NAME.search(name)) and not _WORDS.fullmatch(value)


def _map_text(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(item, change) for item in value]
    return value
