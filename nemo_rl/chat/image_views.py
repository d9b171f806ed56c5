"""Values that hold an `Image`, such as messages and a row's columns, in the forms in which they leave the project.

Users' code gets Pillow images, and logs get descriptions. Either way, a message with images gets a list of parts.
"""

from collections import UserDict
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from nemo_rl.base.image import Image
from nemo_rl.chat.images import IMAGE_MARK, IMAGE_TAG, is_message_with_images, with_parts
from nemo_rl.chat.messages import Messages


def replace_images(
    value: Any, change: Callable[[Image], Any], as_part: Callable[[Image], dict[str, Any]] | None = None
) -> Any:
    """Copy nested lists, tuples and dicts, with `change(image)` in place of each image.

    With `as_part`, each message that has images gets a list of parts as its content, with `as_part(image)` for each.
    """
    if isinstance(value, Image):
        return change(value)
    if isinstance(value, DecodingColumns):
        value = value.data
    if as_part and is_message_with_images(value):
        return with_parts(value, as_part)
    if type(value) is dict:
        return {key: replace_images(member, change, as_part) for key, member in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replace_images(member, change, as_part) for member in value)
    return value


def find_images(value: Any) -> list[Image]:
    """The distinct images anywhere in a value, in order."""
    found: list[Image] = []
    replace_images(value, found.append)
    return list(dict.fromkeys(found))


def images_as_text(value: Any, text_for: Callable[[Image], str]) -> Any:
    """Copy a value, with `text_for(image)` in place of each image. Each message's content stays one string."""
    if is_message_with_images(value):
        message = with_parts(value, lambda image: {"text": text_for(image)})
        return message | {"content": "".join(part["text"] for part in message["content"])}
    if type(value) in (list, tuple):
        return type(value)(images_as_text(member, text_for) for member in value)
    return replace_images(value, text_for, lambda image: {"type": "text", "text": text_for(image)})


def prompt_with_images(prompt: str | Messages, images: Sequence[Image]) -> str | Messages:
    """Make a message of a plain text and the images that were shown with it. Any other prompt is returned as it is."""
    if not (images and isinstance(prompt, str)):
        return prompt
    has_places = prompt.count(IMAGE_TAG) == len(images)
    content = prompt.replace(IMAGE_TAG, IMAGE_MARK) if has_places else IMAGE_MARK * len(images) + prompt
    return [{"role": "user", "content": content, "images": list(images)}]


class PillowView:
    """Converts values for users' code. It decodes each image once, and hands out copies, which the code may change."""

    def __init__(self) -> None:
        self._decode = cache(Image.open)

    def of(self, value: Any) -> Any:
        """Copy a value, with Pillow images. In a message, an image is the part `{"type": "image", "image": ...}`."""
        return replace_images(value, self._picture, lambda image: {"type": "image", "image": self._picture(image)})

    def _picture(self, image: Image) -> Any:
        return self._decode(image).copy()


class DecodingColumns(UserDict[str, Any]):
    """A row's columns, which decode their images whenever they are read. `data` has the columns as they are."""

    def __getitem__(self, name: str) -> Any:
        return PillowView().of(self.data[name])

    def __repr__(self) -> str:
        return repr(images_as_text(self.data, lambda image: size_note(*image.size)))


def size_note(width: int, height: int) -> str:
    """What stands for an image where only text can be shown."""
    return f"[image {width}x{height}]"
