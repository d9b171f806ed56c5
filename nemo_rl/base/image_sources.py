"""Making an `Image` of whatever users give as one: a path, a data URL, bytes, a Pillow image, or the hub's struct."""

import base64
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from nemo_rl.base.image import Image
from nemo_rl.errors import UserError

# Where an object has its image: the hub's struct, and the content parts of transformers, OpenAI and Anthropic.
_SOURCE_KEYS = ("bytes", "image", "image_url", "source", "url", "path")
_BASE64_KEYS = ("data", "base64")
_LONGEST_PATH = 1024


def is_pil_image(value: Any) -> bool:
    """Whether a value is a Pillow image. This does not import Pillow."""
    return any(parent.__module__ == "PIL.Image" for parent in type(value).__mro__)


def is_web_url(value: Any) -> bool:
    return isinstance(value, str) and value[:8].lower().startswith(("http://", "https://"))


def source_of(value: Any) -> Any:
    """Take an image out of the objects around it. None if the value is empty, or only marks an image's place."""
    if isinstance(value, Mapping):
        for key in _BASE64_KEYS:
            if value.get(key) and isinstance(value[key], str):
                return value[key] if value[key].startswith("data:") else f"data:;base64,{value[key]}"
        sources = (source_of(value.get(key)) for key in _SOURCE_KEYS)
        return next((source for source in sources if source is not None), None)
    if isinstance(value, str):
        return value.strip() or None
    return value


def read_image(value: Any, origin: str, folder: Path | None) -> Image:
    """Read and check an image. A URL on the web is never fetched.

    Args:
        value: The image, in any of the forms above.
        origin: Where the value is from, for error messages.
        folder: What a relative path starts from. With None, every path is refused.
    """
    source = source_of(value)
    if isinstance(source, Image):
        return source
    if is_pil_image(source):
        return Image.from_pil(source, origin)
    if isinstance(source, bytes | bytearray):
        return Image.from_bytes(bytes(source), origin)
    if isinstance(source, str) and source.startswith("data:"):
        return _read_data_url(source, origin)
    if not isinstance(source, str | os.PathLike):
        raise UserError(f"{origin} has {value!r:.80} as an image. Give a path, a data URL, bytes or a PIL image.")
    if folder is None:
        raise UserError(f"{origin} names an image by a path or a URL, which is never read. Send a data URL.")
    if is_web_url(source):
        raise UserError(f"{origin} has the URL {source!s:.200} as an image, which is not fetched. Download it.")
    if isinstance(source, str) and source.startswith("file://"):
        source = unquote(source.removeprefix("file://"))
    if isinstance(source, str) and len(source) > _LONGEST_PATH:
        raise UserError(f"{origin} has an image that is too long for a path. Put data:image/png;base64, before base64.")
    name = os.path.expanduser(source)
    # macOS writes an accent in a file's name as a character of its own, and most other systems do not.
    spellings = (folder / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
    path = next(filter(os.path.exists, (folder / name, *spellings)), folder / name)
    return Image.from_file(path, origin)


def _read_data_url(url: str, origin: str) -> Image:
    _, _, encoded = url.partition(";base64,")
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        data = b""
    if not data:
        raise UserError(f"{origin} has an image's data URL that is not of the form data:image/png;base64,...")
    return Image.from_bytes(data, origin)
