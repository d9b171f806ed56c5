"""Making an `Image` of whatever users give as one: a path, a data URL, bytes, a Pillow image, or the hub's struct."""

import base64
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nemo_rl.base.image import Image
from nemo_rl.errors import UserError


def is_pil_image(value: Any) -> bool:
    """Whether a value is a Pillow image. This does not import Pillow."""
    return any(parent.__module__ == "PIL.Image" for parent in type(value).__mro__)


def read_image(value: Any, origin: str, folder: Path | None) -> Image:
    """Read and check an image.

    Args:
        value: The image, in any of the forms above.
        origin: Where the value is from, for error messages.
        folder: What a relative path starts from. With None, every path is refused.
    """
    if isinstance(value, Image):
        return value
    if is_pil_image(value):
        return Image.from_pil(value, origin)
    if isinstance(value, bytes | bytearray):
        return Image.from_bytes(bytes(value), origin)
    if isinstance(value, Mapping):
        for key in ("bytes", "image", "image_url", "url", "path"):
            if value.get(key):
                return read_image(value[key], origin, folder)
    if isinstance(value, str) and value.startswith("data:"):
        return _read_data_url(value, origin)
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{origin} has {value!r:.80} as an image. Give a path, a data URL, bytes or a PIL image.")
    if folder is None:
        raise UserError(f"{origin} names an image by a path or a URL, which is never read. Send a data URL.")
    if str(value).startswith(("http://", "https://")):
        raise UserError(f"{origin} has the URL {value!s:.200} as an image, which is not fetched. Download it.")
    return Image.from_file(folder / Path(value).expanduser(), origin)


def _read_data_url(url: str, origin: str) -> Image:
    _, _, encoded = url.partition(";base64,")
    try:
        data = base64.b64decode(encoded)
    except ValueError:
        data = b""
    if not data:
        raise UserError(f"{origin} has an image's data URL that is not of the form data:image/png;base64,...")
    return Image.from_bytes(data, origin)
