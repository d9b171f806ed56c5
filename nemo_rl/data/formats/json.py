"""Reading JSON Lines, and JSON files that hold a list of rows, without loading the whole file."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.chat.values import check_decoded, too_deep
from nemo_rl.compat.python_parsers import is_unterminated_string
from nemo_rl.data.formats.text import BYTE_ORDER_MARK, TextPieces
from nemo_rl.data.rows import MAX_ROW_CHARACTERS, Row, too_large
from nemo_rl.errors import UserError, first_line

# A file of one object may hold its rows under one of these keys.
_WRAPPER_KEYS = ("data", "rows", "records", "examples", "instances", "items", "train")
_SPACE = re.compile(f"[\\s{BYTE_ORDER_MARK}]*")  # concatenated files have a byte-order mark each
# Matches the start of an object with a quoted key, possibly inside a list, or else an empty object or list.
_JSON_OPENING = re.compile(r"""[\[\s]*\{\s*["'}]|\s*\[\s*\]\s*(\{|\Z)""")
_OBJECT_LINE = re.compile(r'^\{"[^\t\n]*\}$', re.MULTILINE)  # a whole line such as {"a": 1}
# If the buffer ends inside a number, a constant or an escape, the decoder reports an error at that token's start. So an
# error within this many characters of the buffer's end may only mean that more text must be read.
_LONGEST_CUT_TOKEN = 16
_REMEDY = "The file must hold one JSON object per line, or a list of objects."


def is_json(opening: str) -> bool:
    """Guess from the `opening` text of a file whether the file is meant to hold JSON rows.

    Invalid JSON counts too, such as rows below a comment line or with Python's single quotes. An opening bracket alone
    is not enough, since prose may start with one.
    """
    most_lines_are_objects = 2 * len(_OBJECT_LINE.findall(opening)) > opening.count("\n")
    return bool(_JSON_OPENING.match(opening)) or most_lines_are_objects


def read_json(path: Path, pieces: TextPieces) -> Iterator[Row]:
    """Yield the rows of a file with one object after another, a list of objects, or one object around such a list."""
    stream = _JsonStream(path, pieces)
    if stream.peek() == "[":
        yield from _read_list(stream)
    elif stream.peek():
        first = stream.read_row()
        is_only_object = not stream.peek()
        yield from _rows_inside(first, path) if is_only_object else [first]
    while stream.peek():
        yield stream.read_row()


def _read_list(stream: "_JsonStream") -> Iterator[Row]:
    stream.skip()  # the opening bracket
    number = 0
    while stream.peek() != "]":
        if not stream.peek():
            raise UserError(f"{stream.origin} is not JSON: the file ends inside its list, so it was cut short.")
        number += 1
        yield stream.read_row(number)
        if stream.peek() == ",":
            stream.skip()
    stream.skip()  # the closing bracket


def _rows_inside(only_object: Row, path: Path) -> list[Row]:
    """Return the rows that a file's only object has under a key such as `data`, or else that object as a row."""
    key = only_object.find(*_WRAPPER_KEYS)
    items = only_object.columns[key] if key else None
    if not key or not isinstance(items, list) or not items:
        return [only_object]
    if not all(isinstance(item, dict) for item in items):
        return [only_object]
    other_split = only_object.find("validation", "val", "dev", "test")
    if key.lower() == "train" and other_split:
        raise UserError(f"{path} holds the splits {key} and {other_split}. Save each in a file of its own.")
    size = only_object.size // len(items)
    return [Row(columns, f"{path}, row {number} of {key!r}", size) for number, columns in enumerate(items, 1)]


class _JsonStream:
    """Decodes a file's JSON values one by one, and holds no more of the file than the current value needs."""

    def __init__(self, path: Path, pieces: TextPieces) -> None:
        self._path = path
        self._pieces = pieces
        self._buffer = ""
        self._position = 0  # in the buffer
        self._line_number = 1  # at that position
        self._decoder = json.JSONDecoder()

    @property
    def origin(self) -> str:
        return f"{self._path}, line {self._line_number}"

    def peek(self) -> str:
        """Skip whitespace, and return the next character without taking it. Empty at the end of the file."""
        while True:
            space = _SPACE.match(self._buffer, self._position)
            self.skip(len(space[0]) if space else 0)
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def skip(self, count: int = 1) -> None:
        self._line_number += self._buffer.count("\n", self._position, self._position + count)
        self._position += count

    def read_row(self, number_in_list: int | None = None) -> Row:
        """Take the next value, which must be an object."""
        origin = f"{self.origin} (row {number_in_list})" if number_in_list else self.origin
        value, end = self._decode_value(origin)
        source = self._buffer[self._position : end]
        if not isinstance(value, dict):
            raise UserError(f"{origin} holds a {type(value).__name__}. {_REMEDY}")
        if len(source) > MAX_ROW_CHARACTERS:
            raise too_large(origin)
        check_decoded(value, source, origin)
        self.skip(len(source))
        return Row(value, origin, size=len(source))

    def _decode_value(self, origin: str) -> tuple[Any, int]:
        """Decode the next value, reading on until the buffer has all of it. Also return its end in the buffer."""
        while True:
            try:
                return self._decoder.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                may_be_cut_short = is_unterminated_string(error) or error.pos > len(self._buffer) - _LONGEST_CUT_TOKEN
                if may_be_cut_short and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise too_large(origin) from None
                if not may_be_cut_short or not self._read_more():
                    raise UserError(f"{origin} is not JSON: {self._describe(error)}. {_REMEDY}") from None
            except RecursionError:
                raise too_deep(origin) from None
            except ValueError as error:
                raise UserError(f"{origin} cannot be read ({first_line(error)}).") from None

    def _describe(self, error: json.JSONDecodeError) -> str:
        """Say what the decoder found, and where: in which line, or at which character of the value's first line."""
        line_offset = self._buffer.count("\n", self._position, min(error.pos, len(self._buffer) - 1))
        where = (
            f"line {self._line_number + line_offset}" if line_offset else f"character {error.pos - self._position + 1}"
        )
        return f"{error.msg.removesuffix(' at')} at {where}"

    def _read_more(self) -> bool:
        """Read more text into the buffer. Returns False at the end of the file.

        The unread text at least doubles, so that decoding a long value is retried only a few times.
        """
        unread = self._buffer[self._position :]
        new_pieces = []
        new_characters = 0
        for _, piece in self._pieces:
            new_pieces.append(piece)
            new_characters += len(piece)
            if new_characters > len(unread):
                break
        if not new_pieces:
            return False
        self._buffer = "".join([unread, *new_pieces])
        self._position = 0
        return True
