"""Images in messages.

Inside the project, a message's content is always text. It has `IMAGE_MARK` where an image stands, and the message's
key `images` lists those images in order. Chat templates and users' code get the usual list of parts instead.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.base.image import Image
from nemo_rl.base.image_sources import is_pil_image, read_image, source_of
from nemo_rl.errors import UserError

IMAGE_MARK = "\ufdd3"  # Unicode reserves this code point for a program's internal use
IMAGE_TAG = "<image>"  # marks an image's place in the text of a row that has images
_PART_TYPES = ("image", "image_url", "input_image")


def is_image_part(part: Any) -> bool:
    """Whether a part of a message's content carries an image, is one, or marks the place of one."""
    if isinstance(part, dict):
        return part.get("type") in _PART_TYPES
    return isinstance(part, Image) or is_pil_image(part)


def carries_image(part: Any) -> bool:
    """Whether a value from a tool is a content part with an image, as TRL, OpenAI, Anthropic or MCP write it.

    Other JSON may have the same `type`, as a search result like `{"type": "image", "url": ...}` does.
    """
    if not (isinstance(part, dict) and is_image_part(part)):
        return False
    keys = {key for key, value in part.items() if value is not None}
    return bool(keys & {"image", "image_url"}) or keys >= {"data", "mimeType"} or isinstance(part.get("source"), dict)


def has_image_parts(content: Any, role: str) -> bool:
    """Whether a message's content is an image part, or a list of parts with one.

    A tool may return any JSON, which is shown as text. So a tool's result counts only if all of it is texts, images
    and bare places for images.
    """
    parts = content if isinstance(content, list) else [content]
    if not any(map(is_image_part, parts)):
        return False
    return role != "tool" or all(map(_is_part_of_tool_result, parts))


def _is_part_of_tool_result(part: Any) -> bool:
    if not isinstance(part, dict):
        return isinstance(part, str) or is_image_part(part)
    filled = {key: value for key, value in part.items() if value is not None}
    return carries_image(part) or filled == {"type": "image"} or isinstance(filled.get("text"), str)


def is_message_with_images(value: Any) -> bool:
    """Whether a value is a message in the project's form that has images."""
    if not (isinstance(value, dict) and isinstance(value.get("content"), str)):
        return False
    images = value.get("images")
    return isinstance(images, list) and any(isinstance(image, Image) for image in images)


def take_out_images(content: Any, role: str, origin: str, folder: Path | None) -> tuple[Any, list[Image | None]]:
    """Return a message's content with a mark in place of each image part, and the images that those parts carry.

    A part that carries no image gives None. `folder` is as for `read_image`.
    """
    if not has_image_parts(content, role):
        return content, []
    parts = []
    images: list[Image | None] = []
    for part in content if isinstance(content, list) else [content]:
        if is_image_part(part):
            images.append(None if source_of(part) is None else read_image(part, origin, folder))
            part = IMAGE_MARK
        parts.append({"type": "text", "text": part} if isinstance(part, str) else part)
    return parts, images


def place_images(messages: list[dict[str, Any]], images: Sequence[Image], origin: str) -> list[dict[str, Any]]:
    """Put images that were given beside the messages into them, in order.

    The images go to the parts that carry none, or else to each `IMAGE_TAG`, or else before the first user's text.
    """
    check_marks(messages, origin)
    places = images_of(messages).count(None)  # type: ignore[arg-type]
    if images and not places:
        messages = [_with_tags_as_places(message) for message in messages]
        places = images_of(messages).count(None)  # type: ignore[arg-type]
    if images and not places:
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            raise UserError(f"{origin} has images, but no message of the user to put them in.")
        message = messages[first]
        content = IMAGE_MARK * len(images) + message["content"]
        message = message | {"content": content, "images": [*images, *message.get("images", ())]}
        return [*messages[:first], message, *messages[first + 1 :]]
    if places != len(images):
        raise UserError(
            f"{origin} has {len(images)} image{'s' * (len(images) != 1)}, but marks {places} "
            f"place{'s' * (places != 1)} for images. Give one image part or one {IMAGE_TAG} for each."
        )
    unplaced = iter(images)
    return [
        message | {"images": [image or next(unplaced) for image in message["images"]]}
        if "images" in message
        else message
        for message in messages
    ]


def check_marks(messages: Iterable[dict[str, Any]], origin: str) -> None:
    """Refuse messages whose own text has `IMAGE_MARK`."""
    for message in messages:
        if message["content"].count(IMAGE_MARK) != len(message.get("images", ())):
            raise UserError(f"{origin} has U+{ord(IMAGE_MARK):X}, which is no character of Unicode. Remove it.")


def _with_tags_as_places(message: dict[str, Any]) -> dict[str, Any]:
    if message["role"] == "assistant" or IMAGE_TAG not in message["content"]:
        return message
    carried = iter(message.get("images", ()))
    images: list[Image | None] = []
    for index, text in enumerate(message["content"].split(IMAGE_MARK)):
        images += [next(carried)] if index else []
        images += [None] * text.count(IMAGE_TAG)
    return message | {"content": message["content"].replace(IMAGE_TAG, IMAGE_MARK), "images": images}


def images_of(messages: Iterable[dict[str, Any]]) -> list[Image]:
    """All images of some messages, in order."""
    return [image for message in messages for image in message.get("images", ())]


def with_parts(message: dict[str, Any], image_part: Callable[[Image], dict[str, Any]]) -> dict[str, Any]:
    """Copy a message, with its content as a list of parts. `image_part` makes the part for an image."""
    first_text, *later_texts = message["content"].split(IMAGE_MARK)
    parts = [{"type": "text", "text": first_text}] if first_text else []
    for image, text in zip(message.get("images", ()), later_texts, strict=True):
        parts.append(image_part(image))
        if text:
            parts.append({"type": "text", "text": text})
    return {name: value for name, value in message.items() if name != "images"} | {"content": parts}
