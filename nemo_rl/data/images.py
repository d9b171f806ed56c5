"""A row's images: reading and checking them, keeping their bytes out of the cached records, and placing them.

Before a row is hashed and converted, `ImageReader` puts an `Image` in place of each of its images. That `Image` is
only a path, either to the user's file or to a copy of embedded bytes in the cache folder. So neither the records nor
the driver hold images' bytes.
"""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from nemo_rl.base.image import Image
from nemo_rl.base.image_sources import is_web_url, read_image, source_of
from nemo_rl.chat.image_views import replace_images
from nemo_rl.chat.images import has_image_parts, images_of, is_image_part, place_images
from nemo_rl.chat.messages import ROLES, Conversation
from nemo_rl.chat.values import decode_if_json, is_blank
from nemo_rl.data.columns import MESSAGE_COLUMNS, ColumnKeys, holds_images
from nemo_rl.data.image_urls import fetch_image
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, first_line

if TYPE_CHECKING:  # plain rows need no transformers
    from nemo_rl.chat.tokenizer import Encoder

_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".webp")


@dataclass(frozen=True)
class ImageReader:
    """Reads the images of a source's rows. It is pickled and sent to the processes that convert a large source."""

    store: Path  # the folder for images that have no file of their own. Each is named by the hash of its bytes
    keys: ColumnKeys
    model_takes_images: bool  # if not, only the Pillow images of rows from Python are kept, for the user's code
    configured_columns: tuple[str | None, ...] = ()  # any further columns that may have messages

    def read(self, row: Row) -> tuple[Row, list[Image]]:
        """Return the row with an `Image` for each of its images, and all of those. Raises `UserError` for a bad one."""
        if not (self.model_takes_images or row.has_image_objects):
            return row, []
        images = []

        def read_one(value: Any) -> Image:
            image = self._with_file(self._read_image(value, row))
            images.append(image)
            return image

        columns = replace_images(row.columns, read_one) if row.has_image_objects else dict(row.columns)
        if self.model_takes_images:
            image_column = self.keys.image_column(row)
            configured = filter(None, (self.keys.input_key, self.keys.output_key, *self.configured_columns))
            message_columns = {*MESSAGE_COLUMNS, *(name.strip().lower() for name in configured)}
            for name, value in columns.items():
                if name == image_column:
                    columns[name] = self._read_image_column(value, name, row, read_one)
                elif name.strip().lower() in message_columns:
                    columns[name] = _with_parts_read(value, row.origin, read_one)
        return replace(row, columns=columns), images

    def _read_image_column(self, value: Any, name: str, row: Row, read_one: Callable[[Any], Image]) -> Any:
        try:
            return _with_images_read(value, row.origin, read_one)
        except UserError as error:
            if self.keys.image_key or not isinstance(value, str) or value.lower().endswith(_IMAGE_SUFFIXES):
                raise
            raise UserError(f'{error} If {name!r} holds no images, set {self.keys.section}.image_key="".') from error

    def _read_image(self, value: Any, row: Row) -> Image:
        source = source_of(value)
        if not is_web_url(source):
            return read_image(value, row.origin, row.folder)
        if not self.keys.fetch_image_urls:
            raise UserError(
                f"{row.origin} has the URL {source:.200} as an image, which is not fetched unasked. Download the "
                "images, or set data.fetch_image_urls=true."
            )
        return fetch_image(source, row.origin)

    def _with_file(self, image: Image) -> Image:
        """Return the image without its bytes, after writing them to the store if no file has them."""
        if image.path:
            return replace(image, data=None)
        path = (self.store / image.checksum[:2] / image.checksum).absolute()
        stored = replace(image, path=str(path), data=None)
        with suppress(UserError):
            stored.read()
            return stored
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete_on_close=False) as file:
                file.write(image.read())
                file.close()
                os.replace(file.name, path)
        except OSError as error:
            raise UserError(f"Cannot write in {self.store} ({first_line(error)}). Set data.cache_dir.") from error
        return stored


def _with_images_read(value: Any, origin: str, read_one: Callable[[Any], Image]) -> Any:
    """Read the value of the image column: one image, a list of them, or nothing."""
    given = decode_if_json(value, origin)
    if isinstance(given, str) and given.lstrip().startswith("['"):
        raise UserError(f'{origin} has its images as Python prints a list. Write it as JSON: ["a.png", "b.png"].')
    if isinstance(given, list):
        return [read_one(member) for member in given if not _is_empty(member)] or ([] if given else value)
    if is_blank(given):
        return value
    return None if _is_empty(given) else read_one(given)


def _is_empty(value: Any) -> bool:
    """Whether a value stands for no image. Arrow may write that as a struct of nulls."""
    return all(map(_is_empty, value.values())) if isinstance(value, dict) else is_blank(value)


def _with_parts_read(value: Any, origin: str, read_one: Callable[[Any], Image]) -> Any:
    """Read the images that content parts carry, in any messages inside a value. Any other value stays as it is."""
    given = decode_if_json(value, origin) if isinstance(value, str) and "image" in value else value
    changed: Any
    if isinstance(given, dict) and given.keys() & {"role", "from"}:
        role = ROLES.get(str(given.get("role") or given.get("from")).strip().lower(), "")
        with_images = [key for key in ("content", "value") if has_image_parts(given.get(key), role)]
        changed = given | {key: _content_read(given[key], read_one) for key in with_images}
    elif isinstance(given, dict):
        changed = {key: _with_parts_read(member, origin, read_one) for key, member in given.items()}
    elif isinstance(given, list) and given and isinstance(given[0], dict | str):
        changed = [_with_parts_read(member, origin, read_one) for member in given]
    else:
        return value
    return value if changed == given else changed


def _content_read(content: Any, read_one: Callable[[Any], Image]) -> Any:
    if isinstance(content, list):
        return [_content_read(part, read_one) for part in content]
    if is_image_part(content) and source_of(content) is not None:
        return {"type": "image", "image": read_one(content)}
    return content


def column_images(row: Row, keys: ColumnKeys, encoder: "Encoder") -> tuple[list[Image], str | None]:
    """The images in the image column of a row that `ImageReader` has read, and that column's name.

    For a model that reads only text, no column is an image column.
    """
    column = keys.image_column(row) if encoder.image_processor else None
    value: Any = row.columns[column] if column else None
    if not holds_images(value):
        return [], column
    return value if isinstance(value, list) else [value], column


def with_images(conversation: Conversation, images: list[Image], row: Row, encoder: "Encoder") -> Conversation:
    """Put the images of a row's image column into its conversation. Raises `UserError` if they do not fit it."""
    if not images and not images_of(conversation.messages):
        return conversation
    encoder.processor_for(row.origin)  # which refuses images for a model that reads only text
    return replace(conversation, messages=place_images(conversation.messages, images, row.origin))


def check_no_images(row: Row, keys: ColumnKeys, encoder: "Encoder", shape: str) -> None:
    """Refuse images beside a `shape` of row that has no place for them, such as "a document"."""
    images, column = column_images(row, keys, encoder)
    if images and not keys.allow_unused_columns:
        raise UserError(
            f"{row.origin} has images in {column!r}, but is read as {shape}, which has no place for them. Give "
            "messages or a prompt, or set data.allow_unused_columns=true to train without the images."
        )


def file_state(path: str) -> list[int] | None:
    """What the file system says of an image's file, which changes whenever the file does. None if it is gone."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
