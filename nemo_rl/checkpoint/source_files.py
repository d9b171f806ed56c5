"""The starting model's config and tokenizer files, byte for byte.

transformers rewrites these files as it saves them, in a form that its older versions misread or cannot load. So a
checkpoint keeps the originals too, and an export starts from them.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

SOURCE_FILES = "source"  # the subfolder of a checkpoint's model files that holds the originals
CONFIG, TOKENIZER_CONFIG = "config.json", "tokenizer_config.json"
_TOKENIZER_PATTERNS = (
    *("tokenizer*.json", "special_tokens_map.json", "added_tokens.json", "tekken.json", "vocab.*", "merges.txt"),
    *("*.model", "tokenizer.model.*", "*.tiktoken", "chat_template.jinja", "additional_chat_templates/*.jinja"),
)

type Files = dict[str, bytes]  # by their paths in a model's folder


def config_files(model_name: str) -> Files:
    """The model's config, with the code that it names, if any. Empty if the model is not on this machine."""
    files = _read(model_name, [CONFIG])
    return files | _read(model_name, ["*.py"]) if b'"auto_map"' in files.get(CONFIG, b"") else files


def tokenizer_files(model_name: str) -> Files:
    """The files of the model's tokenizer. Empty if the model is not on this machine."""
    files = _read(model_name, _TOKENIZER_PATTERNS)
    return files | _read(model_name, ["*.py"]) if b'"auto_map"' in files.get(TOKENIZER_CONFIG, b"") else files


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _read(model_name: str, patterns: Sequence[str]) -> Files:
    if not (folder := _local_folder(model_name)):
        return {}
    found = sorted({file for pattern in patterns for file in folder.glob(pattern) if file.is_file()})
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in found}


def _local_folder(model_name: str) -> Path | None:
    """A model from the hub is in the cache, where loading its config and tokenizer has put their files."""
    if (folder := Path(model_name).expanduser()).is_dir():
        return folder
    for name in (CONFIG, TOKENIZER_CONFIG, "tokenizer.json"):
        try:
            if isinstance(cached := try_to_load_from_cache(model_name, name), str):
                return Path(cached).parent
        except ValueError:  # it is no id, but the path of a folder that is gone
            break
    return None
