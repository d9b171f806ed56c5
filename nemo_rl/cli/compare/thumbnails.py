"""The thumbnails of the page of `nemo-rl compare`. Each is embedded once, as a CSS class, however often it is shown."""

import base64
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.tracking.thumbnails import LONGEST_SIDE, StoredImage, note_for

_MAX_FILE_BYTES = 2**17  # more than any thumbnail that a run writes
_JPEG_START = b"\xff\xd8\xff"
_LEAST_SIDE = 48  # a smaller image is enlarged to this many pixels


@dataclass(frozen=True)
class Thumbnail:
    """An image in a cell. Nothing in it is text from a run, so it is safe in HTML and in CSS."""

    css_class: str
    width: int  # on the page
    ratio: str  # of the width to the height
    note: str
    data: str  # a JPEG file, in base64


def read_thumbnail(image: StoredImage, run_folder: Path) -> Thumbnail | None:
    """None if the file is missing or is no thumbnail. A link is not followed, since the page may be passed on."""
    path = run_folder / image["thumbnail"]
    try:
        if path.is_symlink() or path.parent.is_symlink() or not path.is_file():
            return None
        content = path.read_bytes() if path.stat().st_size <= _MAX_FILE_BYTES else b""
    except OSError:
        return None
    if not content.startswith(_JPEG_START):
        return None
    width, height = image["width"], image["height"]
    longest = max(width, height)
    return Thumbnail(
        css_class=f"image-{path.stem}",
        width=max(1, width * min(max(longest, _LEAST_SIDE), LONGEST_SIDE) // longest),
        ratio=f"{width} / {height}",
        note=note_for(image),
        data=base64.b64encode(content).decode(),
    )
