"""The small files beside a model's weights that its tokenizer does not load: generation and processor settings.

A run reads them to find the chat template and the end-of-sequence ids, and an export copies them.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from nemo_rl.errors import UserError, first_line

GENERATION_CONFIG = "generation_config.json"
TEMPLATE_FILE = "chat_template.json"
# These tell a server how to prepare images, video and audio for a multimodal model.
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    TEMPLATE_FILE,
)


def model_file(model_name: str, file: str) -> bytes | None:
    """Read a file from a model's folder or from the hub. None if the model has no such file."""
    with suppress(OSError):
        return Path(str(cached_file(model_name, file))).read_bytes()
    return None


def processor_files(model_name: str) -> dict[str, bytes]:
    """Read the files of a multimodal model's processor, by file name. A text model has none."""
    contents = {file: model_file(model_name, file) for file in _PROCESSOR_FILES}
    return {file: content for file, content in contents.items() if content}


def processor_template(model_name: str, section: str = "policy") -> str | None:
    """Read the chat template that some models keep only with their processor, where a tokenizer does not look.

    Returns None if there is none. `section` is the model's config section, for error messages.
    """
    content = model_file(model_name, TEMPLATE_FILE)
    if not content:
        return None
    try:
        return json.loads(content)["chat_template"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"Cannot read {TEMPLATE_FILE} of {model_name} ({first_line(error)}). Set {section}.tokenizer.chat_template."
        ) from error


def generation_settings(file: bytes | None, model_config: Any) -> dict[str, Any]:
    """Parse the content of a model's generation_config.json.

    As in transformers, a missing or invalid file is replaced by the end-of-sequence id of `model_config` alone.
    """
    try:
        return dict(json.loads(file or ""))
    except (ValueError, TypeError):
        return {"eos_token_id": getattr(model_config.get_text_config(), "eos_token_id", None)}
