"""Images in stored samples. A sample has a small JSON object for each image, which names a thumbnail in the run folder.

A thumbnail is named after its image's content, so a run writes it once, however many samples have the image.
"""

import re
from pathlib import Path
from typing import Any

from nemo_rl.base.image import Image
from nemo_rl.chat.image_views import size_note
from nemo_rl.tracking.folder import THUMBNAILS

LONGEST_SIDE = 192  # of a thumbnail, in pixels
_NAME = re.compile(rf"{THUMBNAILS}/[0-9a-f]{{32}}\.jpg")

type StoredImage = dict[str, Any]


def as_stored(image: Image) -> StoredImage:
    """The object that stands for an image in a sample: as a part of a message, or as the value of a column."""
    width, height = image.size
    return {"type": "image", "width": width, "height": height, "thumbnail": f"{THUMBNAILS}/{image.digest}.jpg"}


def is_stored_image(value: Any) -> bool:
    """Whether a value is a result of `as_stored`. A row may hold any JSON, so this checks each field."""
    if not (isinstance(value, dict) and value.get("type") == "image"):
        return False
    has_size = all(type(value.get(side)) is int and 0 < value[side] < 2**31 for side in ("width", "height"))
    return has_size and bool(_NAME.fullmatch(str(value.get("thumbnail"))))


def stored_images(value: Any) -> list[StoredImage]:
    """The distinct images anywhere in a part of a stored sample, in order."""
    if is_stored_image(value):
        return [value]
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return list({image["thumbnail"]: image for member in members for image in stored_images(member)}.values())


def note_for(image: StoredImage) -> str:
    return size_note(image["width"], image["height"])


def content_pieces(content: Any) -> list[str | StoredImage]:
    """The texts and images of a stored message's content."""
    if not (isinstance(content, list) and any(map(is_stored_image, content))):
        return [str(content)]
    return [part if is_stored_image(part) else str(part.get("text", "")) for part in content if isinstance(part, dict)]


def with_notes(value: Any) -> Any:
    """Copy a part of a stored sample, with a note such as `[image 512x384]` in place of each image."""
    if is_stored_image(value):
        return note_for(value)
    if isinstance(value, list):
        return list(map(with_notes, value))
    if not isinstance(value, dict):
        return value
    if "role" in value and isinstance(value.get("content"), list) and stored_images(value["content"]):
        value = value | {"content": "".join(map(with_notes, content_pieces(value["content"])))}
    return {key: with_notes(member) for key, member in value.items()}


def write_thumbnail(image: Image, run_folder: Path) -> None:
    """Write an image's thumbnail, unless the run has it. Raises `OSError`, or `UserError` if the image has gone."""
    path = run_folder / as_stored(image)["thumbnail"]
    if path.exists() or not (image.data or image.path):  # without its bytes, an earlier attempt has failed
        return
    picture = image.open()
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    picture.info = {}  # a JPEG's comment would be copied
    path.parent.mkdir(exist_ok=True)
    temporary = path.with_name(".unfinished")
    picture.save(temporary, "JPEG", quality=80)
    temporary.replace(path)
