"""What a tool, an environment or a simulated user tells the model: text, or text with images.

`ContentReader` runs in the episode's process. So the user's code pays for encoding and checking its images, and only
encoded files reach the driver.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.base.failure import Failure
from nemo_rl.base.image import Image
from nemo_rl.base.image_sources import is_pil_image, read_image
from nemo_rl.chat.images import IMAGE_MARK, carries_image
from nemo_rl.errors import UserError

ORIGIN = "The result"  # how error messages about an image begin


class WrongResult(Exception):
    """The user's code has returned something of the wrong type, or an image that cannot be used."""

    @classmethod
    def of_image(cls, error: UserError) -> "WrongResult":
        return cls(f"returned an image that cannot be used ({error})")


@dataclass(frozen=True)
class Content:
    """The content of a message, in the form that `chat/images.py` describes."""

    text: str
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class ToolResult:
    content: Content  # what the model is shown
    failure: Failure | None = None

    @classmethod
    def of_unusable_image(cls, error: WrongResult) -> "ToolResult":
        return cls(Content("Error: The tool returned an image that cannot be shown."), Failure(str(error), "image"))


@dataclass(frozen=True)
class ContentReader:
    """Converts what the user's code has returned to `Content`, whose text is cut to `max_chars`."""

    max_chars: int
    takes_images: bool  # whether the model does

    def of_tool(self, result: Any) -> Content:
        """A result without images becomes its `str`. Raises `WrongResult` for an image that cannot be used."""
        parts = self._parts(result) or [str(result)]
        excess = sum(len(part) for part in parts if isinstance(part, str)) - self.max_chars
        note = f"\n[{excess:,} more characters were cut off]" if excess > 0 else ""
        content = self._joined(parts)
        return Content(content.text + note, content.images)

    def of_message(self, result: Any, source: str = "") -> Content | None:
        """Read a result that must be text, images or None. Raises `WrongResult`, whose message includes `source`."""
        if result is None:
            return None
        parts = [result] if isinstance(result, str) else self._parts(result, may_be_only_text=True)
        if parts is None:
            raise WrongResult(f"returned {result!r:.80}{source}, and not text, images or None")
        return self._joined(parts)

    def _parts(self, result: Any, may_be_only_text: bool = False) -> list[str | Image] | None:
        """The texts and images of a result that is an image, or a list of parts with one. None for any other result."""
        given = result if isinstance(result, list | tuple) else [result]
        are_parts = all(self._is_image(part) or _text_of(part) is not None for part in given)
        is_meant_as_parts = any(self._is_image(part) or (may_be_only_text and type(part) is dict) for part in given)
        if not (are_parts and is_meant_as_parts):
            if self.takes_images and any(map(_is_raw_image, given)):  # the model would be shown its numbers
                raise WrongResult("returned an image as an array or as bytes. Return a PIL image")
            if _has_pil_image(result):  # its `str` would show the model only the object's address
                raise WrongResult(
                    "returned a PIL image inside other data. Return the image itself, or a list of parts such as "
                    '{"type": "image", "image": image} and {"type": "text", "text": text}'
                )
            return None
        try:
            return [read_image(part, ORIGIN, None) if self._is_image(part) else str(_text_of(part)) for part in given]
        except UserError as error:
            raise WrongResult.of_image(error) from None

    def _is_image(self, part: Any) -> bool:
        """For a model that reads only text, plain JSON is never an image, whatever its keys are."""
        if not carries_image(part):
            return is_pil_image(part)
        return self.takes_images or is_pil_image(part.get("image"))

    def _joined(self, parts: Sequence[str | Image]) -> Content:
        """Cut the text, but keep every image."""
        images = tuple(part for part in parts if isinstance(part, Image))
        room = self.max_chars
        texts = []
        for part in parts:
            if isinstance(part, Image):
                texts.append(IMAGE_MARK)
            else:
                texts.append(without_marks(part[:room]))
                room -= len(texts[-1])
        return Content("".join(texts), images)


def without_marks(text: str) -> str:
    """Keep a text from passing for an image's place."""
    return text.replace(IMAGE_MARK, "\ufffd")


def _text_of(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, dict) and part.get("type") == "text" else part
    return text if isinstance(text, str) else None


def _is_raw_image(value: Any) -> bool:
    """Whether a value is a frame of pixels, as Gymnasium renders it, or the bytes of a PNG or JPEG file."""
    if isinstance(value, bytes):
        return value.startswith((b"\x89PNG", b"\xff\xd8\xff"))
    return str(getattr(value, "dtype", "")) == "uint8" and tuple(getattr(value, "shape", ()))[2:] in ((3,), (4,))


def _has_pil_image(value: Any, depth: int = 4) -> bool:
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return depth > 0 and any(_has_pil_image(member, depth - 1) for member in members)
    return is_pil_image(value)
