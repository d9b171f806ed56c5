"""The files that tell a server how to prepare images, video and audio for a model's towers."""

import json
from contextlib import suppress
from pathlib import Path

from transformers.utils import cached_file

from nemo_rl.errors import UserError, first_line

TEMPLATE_FILE = "chat_template.json"
_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    *("audio_tokenizer_config.json", TEMPLATE_FILE),
)


def model_file(model_name: str, file: str) -> bytes | None:
    """The content of a file in a model's folder or on the hub, if it has that file."""
    with suppress(OSError):
        return Path(str(cached_file(model_name, file))).read_bytes()
    return None


def processor_files(model_name: str) -> dict[str, bytes]:
    return {file: content for file in _FILES if (content := model_file(model_name, file))}


def processor_template(model_name: str, section: str = "policy") -> str | None:
    """Some models keep their chat template only here, where a tokenizer does not look."""
    try:
        return json.loads(content)["chat_template"] if (content := model_file(model_name, TEMPLATE_FILE)) else None
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {TEMPLATE_FILE} of {model_name} ({first_line(error)}). Set {section}.tokenizer.chat_template."
        ) from error
