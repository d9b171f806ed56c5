"""Reading a starting model's config and tokenizer files, byte for byte.

transformers rewrites these files as it saves them, in a form that its older versions misread or cannot load. So a
checkpoint keeps the originals too, and an export starts from the originals.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

SOURCE_FILES = "source"  # the subfolder of a checkpoint's huggingface/ that holds the originals
CONFIG = "config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
_TOKENIZER_PATTERNS = (
    "tokenizer*.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "*.model",
    "tokenizer.model.*",
    "*.tiktoken",
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)

type Files = dict[str, bytes]  # the content of each file, by its path within a model's folder


def config_files(model_name: str) -> Files:
    """Read a model's config, and its Python files if the config names any. Empty if it is not on this machine."""
    files = _read_files(model_name, [CONFIG])
    if b'"auto_map"' in files.get(CONFIG, b""):
        files |= _read_files(model_name, ["*.py"])
    return files


def tokenizer_files(model_name: str) -> Files:
    """Read a model's tokenizer files, with any Python files that they name. Empty if it is not on this machine."""
    files = _read_files(model_name, _TOKENIZER_PATTERNS)
    if b'"auto_map"' in files.get(TOKENIZER_CONFIG, b""):
        files |= _read_files(model_name, ["*.py"])
    return files


def write_files(files: Mapping[str, bytes], folder: Path) -> None:
    """Write files into `folder`, and make any folders that they need."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def _read_files(model_name: str, patterns: Sequence[str]) -> Files:
    folder = _local_folder(model_name)
    if folder is None:
        return {}
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}


def _local_folder(model_name: str) -> Path | None:
    """The model's folder on this machine, or None.

    For a hub id, this is a folder in the hub's cache, which loading the config or the tokenizer has filled.
    """
    folder = Path(model_name).expanduser()
    if folder.is_dir():
        return folder
    for file_name in (CONFIG, TOKENIZER_CONFIG, "tokenizer.json"):
        try:
            cached = try_to_load_from_cache(model_name, file_name)
        except ValueError:  # the name is no hub id, but the path of a folder that is gone
            return None
        if isinstance(cached, str):
            return Path(cached).parent
    return None
