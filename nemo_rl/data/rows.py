"""A row of data as it was read, the limits on its size, and rows that are given as Python objects."""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any

from nemo_rl.base.image import Image
from nemo_rl.base.image_sources import is_pil_image, read_image
from nemo_rl.chat.values import MAX_DEPTH, as_text, is_blank, too_deep
from nemo_rl.errors import UserError, nearest

MAX_ROW_CHARACTERS = 2**25
MAX_MESSAGES = 10_000  # in one conversation

# A word that is a setting, and not text for a model.
_FLAG = re.compile(r"true|false|on|off|yes|no|none|null|n/a|enabled|disabled|auto|low|medium|high", re.IGNORECASE)
# A URL, or one word with a digit or an inner separator, such as 17, doc_a and docs/x.md.
_ID = re.compile(r"(?=.*(\d|\w[_./]\w))[\w./:#-]{1,200}|https?://\S+", re.ASCII)
# Beside text, lists and dicts, a row given from Python may hold only these types. Rows are cached and sent to reward
# processes, which know none of the caller's classes.
_PLAIN_TYPES = (type(None), bool, int, float, bytes, Decimal, date, datetime, time, timedelta)


@dataclass(frozen=True)
class Row:
    """One row of a data set: its columns, and what is known about where it came from.

    `find` and `get` take names in lower case, and ignore the case of the row's column names and spaces around them.
    """

    columns: dict[str, Any]
    origin: str  # such as "train.jsonl, line 3", for error messages
    size: int = 0  # roughly, in characters
    null_filled: bool = False  # it is from Arrow, which fills the keys that a nested object lacks with null
    delimiter: str = ""  # of the CSV or TSV file that it comes from
    allow_suspect: bool = False  # `data.allow_suspect_rows`: take it as written, even if it looks like a mistake
    folder: Path | None = None  # what the relative paths of its images start from. With None, no path is read
    has_image_objects: bool = False  # it is from Python, and has an `Image` in place of each Pillow image

    @cached_property
    def _names_by_lowercase(self) -> dict[str, str]:
        return {name.strip().lower(): name for name in self.columns}

    def find(self, *names: str) -> str | None:
        """Return the row's name for the first of these columns that has a value, or else for the first that exists."""
        present = [self._names_by_lowercase[name] for name in names if name in self._names_by_lowercase]
        for column in present:
            if not is_blank(self.columns[column]):
                return column
        return present[0] if present else None

    def get(self, *names: str) -> Any:
        """Return the value of the first of these columns that is not blank, or None."""
        column = self.find(*names)
        if column is None or is_blank(self.columns[column]):
            return None
        return self.columns[column]

    def choose(self, configured: str | None, usual: Sequence[str], key: str) -> str | None:
        """Return the row's name for the column that the user has configured, or else `find` one of the `usual` ones.

        Raises `UserError` if the row lacks the configured column. `key` is the config key that names it.
        """
        if configured is None:
            return self.find(*usual)
        column = configured if configured in self.columns else self.find(configured.strip().lower())
        if column:
            return column
        hint = f" Did you mean {nearest(configured, self.columns)}?" if self.columns else ""
        raise UserError(f"{self.origin} has no column {configured!r}, which {key} names.{hint}")

    def canonical_bytes(self) -> bytes:
        """Serialise all columns, so that rows with equal columns, in any order, give equal bytes."""
        return json.dumps(sorted(self.columns.items()), default=str).encode()

    def describe_columns(self) -> str:
        """List the names of the columns, as a clause of an error message."""
        return f"its columns are {', '.join(map(repr, self.columns)) or 'none':.300}"


def is_flag_or_id(value: Any) -> bool:
    """Whether a value is metadata, such as `off`, 17 or a file's name, and not text for a model."""
    text = (as_text(value) or "").strip()
    return " " not in text and bool(_FLAG.fullmatch(text) or _ID.fullmatch(text))


def too_large(origin: str) -> UserError:
    """Make the error for a row that has more than `MAX_ROW_CHARACTERS`."""
    return UserError(f"{origin} has more than {MAX_ROW_CHARACTERS:,} characters. Split or remove the row.")


class MemoryRows:
    """The rows that a caller of `nemo_rl.train` gives as Python objects. Iterating checks them and yields `Row`s.

    Args:
        rows: An iterable of dicts, such as a list or a `datasets.Dataset`.
        name: The argument that they were given as, for error messages.
    """

    def __init__(self, rows: Any, name: str) -> None:
        is_data_frame = hasattr(rows, "iterrows")
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable) or is_data_frame:
            raise UserError(
                f"{name}= takes a list of dicts or a datasets.Dataset, not a {type(rows).__name__}. Choose a split of "
                'a DatasetDict, give a DataFrame as to_dict("records"), and name a file in the config. A dict of sets '
                'to mix cannot have the name "train".'
            )
        self._name = name
        self._is_arrow = hasattr(rows, "features")
        self._rows: Any = rows if hasattr(rows, "__len__") else list(rows)  # they are read more than once

    def __iter__(self) -> Iterator[Row]:
        for index, given in enumerate(self._given_rows()):
            origin = f"{self._name}[{index}]"
            if not isinstance(given, Mapping):
                raise UserError(f"{origin} is a {type(given).__name__}. Each row must be a dict of columns.")
            yield replace(plain_row(given, origin), null_filled=self._is_arrow)

    def _given_rows(self) -> Iterator[Any]:
        """Yield the rows. A `datasets.Dataset` gives its images as files, which saves encoding them again."""
        features = getattr(self._rows, "features", None) or {}
        image_columns = [name for name, feature in features.items() if _is_image_feature(feature)]
        if not image_columns or getattr(self._rows, "format", {}).get("type") is not None:
            yield from self._rows
            return
        rows = self._rows.with_format(None, columns=[name for name in features if name not in image_columns])
        image_tables = self._rows.with_format("arrow", columns=image_columns)
        for index in range(len(rows)):
            [files] = image_tables[index].to_pylist()
            origin = f"{self._name}[{index}]"
            columns = rows[index] | {name: _read_image_feature(value, origin) for name, value in files.items()}
            yield {name: columns[name] for name in features}

    def digest(self) -> str:
        """Hash all the rows, for the key of the cache."""
        digest = hashlib.sha256()
        for row in self:
            digest.update(repr(row).encode())
        return digest.hexdigest()


def _is_image_feature(feature: Any) -> bool:
    """Whether a column of a `datasets.Dataset` is decoded to an image, or to a list of images."""
    feature = getattr(feature, "feature", feature)
    return type(feature).__name__ == "Image" and feature.decode


def _read_image_feature(value: Any, origin: str) -> Any:
    if isinstance(value, list):
        return [_read_image_feature(member, origin) for member in value]
    return None if value is None else read_image(value, origin, Path())


def plain_row(given: Mapping[Any, Any], origin: str) -> Row:
    """Make a row from a dict of Python objects. Raises `UserError` if it is too large, or holds no plain data."""
    images: list[Image] = []
    try:
        columns = {str(name): _to_plain_value(value, origin, images) for name, value in given.items()}
    except UnicodeError:
        raise UserError(f"{origin} is not valid Unicode: it has half of a surrogate pair.") from None
    size = len(str(columns))
    if size > MAX_ROW_CHARACTERS:
        raise too_large(origin)
    size += sum(len(image.data or b"") for image in images)
    return Row(columns, origin, size, folder=Path(), has_image_objects=bool(images))


def _to_plain_value(value: Any, origin: str, images: list[Image], depth: int = 1) -> Any:
    """Copy a value using built-in types and `Image` alone, and add each image to `images`.

    Arrays, tensors and tuples become lists, and a path becomes text.
    """
    if depth > MAX_DEPTH:
        raise too_deep(origin)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, str):
        return str.encode(value).decode()  # which checks that it is valid Unicode, and drops a subclass
    if isinstance(value, Mapping):
        return {
            key if type(key) is int else str(key): _to_plain_value(member, origin, images, depth + 1)
            for key, member in value.items()
        }
    if isinstance(value, list | tuple):
        return [_to_plain_value(member, origin, images, depth + 1) for member in value]
    if type(value) in _PLAIN_TYPES:
        return value
    if not (isinstance(value, Image) or is_pil_image(value)):
        raise UserError(f"{origin} holds a {type(value).__name__}. Give text, numbers, dates, images, lists and dicts.")
    images.append(read_image(value, origin, folder=None))
    return images[-1]
