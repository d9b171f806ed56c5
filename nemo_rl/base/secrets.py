"""Keeping the values of secret environment variables out of everything that a run writes and prints.

A secret's value is replaced by the placeholder `<redacted:NAME>`, where NAME is the variable's name.
"""

import json
import os
import re
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

from nemo_rl.errors import UserError

# The run logs in to services with these variables. An episode's code gets them only if the user lists them.
RUN_CREDENTIALS = ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "WANDB_API_KEY", "RAY_AUTH_TOKEN")
# In characters. A shorter value, such as the EMPTY that local servers take as their key, would match ordinary text.
SHORTEST_SECRET = 8

# It lists the variables that `register_secret` was given. Being a variable itself, it reaches the run's processes.
_REGISTERED_NAMES = "NEMO_RL_REDACTED_VARIABLES"
_SECRET_NAME = re.compile(r"(?i)SECRET|PASSW|(?:API|ACCESS|PRIVATE)_?KEY|(?:^|_)TOKEN(?:_|$)")
# A variable with such a name may be a plain setting, as in INPUT_KEY=question. It counts as a secret only if its
# value looks generated, that is, if it does not consist of plain words.
_DOUBTFUL_NAME = re.compile(r"(?i)(?:KEY|TOKEN)$|(?:^|_)(?:KEY|AUTH|PASS|PAT|CREDENTIALS?)(?:_|$)")
_PLAIN_WORDS = re.compile(r"[A-Za-z]{1,15}(?:[ _./-][A-Za-z]{1,15})*")
# The path of a file that holds a secret is not a secret. Nor is a tokenizer's special token, such as <|im_end|>.
_PATH_NAME = re.compile(r"(?i)_(?:PATH|FILE|DIR|SOCK)$")
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]")
_URL_WITH_PASSWORD = re.compile(r"://[^/\s:]*:[^/\s]+@")
_PLACEHOLDER = re.compile(r"<redacted:(\w+)>")

type _Pairs = tuple[tuple[str, str], ...]

_secrets_of_other_nodes: dict[str, str] = {}  # each secret, and the name of its variable


def is_secret(name: str, value: str, is_registered: bool = False) -> bool:
    """Whether a variable with this name and value is redacted."""
    if len(value) < SHORTEST_SECRET:
        return False
    if is_registered:
        return True
    if _PATH_NAME.search(name) or _SPECIAL_TOKEN.fullmatch(value):
        return False
    if _SECRET_NAME.search(name) or _URL_WITH_PASSWORD.search(value):
        return True
    return bool(_DOUBTFUL_NAME.search(name)) and not _PLAIN_WORDS.fullmatch(value)


def name_suggests_secret(name: str) -> bool:
    """Whether a variable with this name is secret, at least if its value looks generated."""
    return bool(_SECRET_NAME.search(name) or _DOUBTFUL_NAME.search(name)) and not _PATH_NAME.search(name)


def add_secrets(name_by_secret: Mapping[str, str]) -> None:
    """In this process, also redact the `secrets_of_environment` of another node."""
    _secrets_of_other_nodes.update(name_by_secret)


def secrets_of_environment() -> dict[str, str]:
    """Return each secret among this process's environment variables, with the name of its variable."""
    return _secrets_among(tuple(os.environ.items()))


def register_secret(name: str) -> None:
    """Treat a variable as secret whatever its name is, in this process and in those that it starts from now on."""
    names = {*os.environ.get(_REGISTERED_NAMES, "").split(), name}
    os.environ[_REGISTERED_NAMES] = " ".join(sorted(names))


def redacted(value: Any, objects_as_text: bool = False) -> Any:
    """Replace each secret in a string, or in the strings of nested lists and dicts, by its placeholder.

    To redact many values, pass them as one list, so that the environment is read only once.

    Args:
        value: What to redact. It is not changed in place. The keys of its dicts are not redacted.
        objects_as_text: Also convert each object that JSON has no type for to a string, and redact that string.
    """
    redact_text = _text_redactor(tuple(os.environ.items()), tuple(_secrets_of_other_nodes.items()))
    if redact_text is None and not objects_as_text:
        return value
    return _map_text(value, redact_text or str, objects_as_text)


def with_secrets(config: Any) -> Any:
    """Undo `redacted`, so that a run's stored config can be used again.

    Raises:
        UserError: A placeholder names a variable that is not set.
    """

    def secret_for(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        if name not in os.environ:
            raise UserError(f"The config has {placeholder[0]} in place of a secret. Set the variable {name}.")
        return os.environ[name].strip()

    return _map_text(config, lambda text: _PLACEHOLDER.sub(secret_for, text))


def with_known_secrets(config: Any) -> Any:
    """As `with_secrets`, but the placeholder of a variable that has no such value any more stays.

    The other variables are registered, so that `redacted` hides what the run that stored the config hid.
    """

    def secret_for(placeholder: re.Match[str]) -> str:
        name = placeholder[1]
        value = os.environ.get(name, "").strip()
        if len(value) < SHORTEST_SECRET:
            return placeholder[0]
        register_secret(name)
        return value

    return _map_text(config, lambda text: _PLACEHOLDER.sub(secret_for, text))


def may_stand_for(stored: Any, value: Any) -> bool:
    """Whether a redacted value equals another, if each placeholder may be any text. A secret may have changed since."""
    if stored == value:
        return True
    around_placeholders = _PLACEHOLDER.split(json.dumps(stored, default=str))[::2]
    pattern = r'(?:[^"\\]|\\.)+'.join(map(re.escape, around_placeholders))  # any text within one JSON string
    return bool(re.fullmatch(pattern, json.dumps(value, default=str)))


def _secrets_among(environment: _Pairs) -> dict[str, str]:
    registered = dict(environment).get(_REGISTERED_NAMES, "").split()
    name_by_secret: dict[str, str] = {}
    for name, value in sorted(environment):
        if is_secret(name, value.strip(), is_registered=name in registered):
            name_by_secret.setdefault(value.strip(), name)
    return name_by_secret


@lru_cache(maxsize=1)
def _text_redactor(environment: _Pairs, other_secrets: _Pairs) -> Callable[[str], str] | None:
    """Search the environment for secrets. Return a function that redacts them in a string, or None if there are none.

    The cache is keyed by the environment, so the search runs once, and again only when a variable changes. Users' code
    may set a secret at any time, for example with `load_dotenv()`.
    """
    name_by_secret = dict(other_secrets) | _secrets_among(environment)
    if not name_by_secret:
        return None
    longest_first = sorted(name_by_secret, key=len, reverse=True)  # one secret may be a prefix of another
    any_secret = re.compile("|".join(map(re.escape, longest_first)))

    def redact_text(text: str) -> str:
        return any_secret.sub(lambda match: f"<redacted:{name_by_secret[match[0]]}>", text)

    return redact_text


def _map_text(value: Any, change: Callable[[str], str], objects_as_text: bool = False) -> Any:
    """Copy nested lists and dicts, and apply `change` to each string among their values."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, Mapping):
        return {key: _map_text(child, change, objects_as_text) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return [_map_text(child, change, objects_as_text) for child in value]
    if objects_as_text and not isinstance(value, int | float | None):
        return change(str(value))
    return value
