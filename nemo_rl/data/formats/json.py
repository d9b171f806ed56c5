"""JSON Lines, and JSON files that hold a list of rows."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_rl.data import rows
from nemo_rl.data.formats.text import TextPieces
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, first_line

# A file of one object may hold its rows under one of these keys.
_WRAPPERS = ("data", "rows", "records", "examples", "instances", "items", "train")
_SPACE = re.compile("[\\s\ufeff]*")  # joined files have a byte-order mark each
_OPENING = re.compile(r"""[\[\s]*\{\s*["'}]|\s*\[\s*\]\s*(\{|\Z)""")
_OBJECT_LINE = re.compile(r'^\{"[^\t\n]*\}$', re.MULTILINE)
_REMEDY = "The file must hold one JSON object per line, or a list of objects."


def is_json(opening: str) -> bool:
    """Whether text is meant as JSON rows, even under a comment or with Python's quotes. Prose may open with `[`."""
    return bool(_OPENING.match(opening)) or 2 * len(_OBJECT_LINE.findall(opening)) > opening.count("\n")


def read_json(path: Path, pieces: TextPieces) -> Iterator[Row]:
    stream = _Stream(path, pieces)
    first = True
    while mark := stream.peek():
        if first and mark == "[":
            yield from _listed(stream)
        else:
            row = stream.row()
            yield from _wrapped(row, path) if first and not stream.peek() else [row]
        first = False


def _listed(stream: "_Stream") -> Iterator[Row]:
    stream.skip()
    number = 0
    while (mark := stream.peek()) != "]":
        if not mark:
            raise UserError(f"{stream.origin} is not JSON: the file ends inside its list, so it was cut short.")
        number += 1
        yield stream.row(number)
        if stream.peek() == ",":
            stream.skip()
    stream.skip()


def _wrapped(whole: Row, path: Path) -> list[Row]:
    name = whole.find(*_WRAPPERS)
    items = whole.columns[name] if name else None
    if not name or not isinstance(items, list) or not items or not all(isinstance(item, dict) for item in items):
        return [whole]
    if name.lower() == "train" and (other := whole.find("validation", "val", "dev", "test")):
        raise UserError(f"{path} holds the splits {name} and {other}. Save each in a file of its own.")
    return [Row(item, f"{path}, row {n} of {name!r}", whole.size // len(items)) for n, item in enumerate(items, 1)]


class _Stream:
    """Decodes a file's JSON values one by one, holding no more of it than the current value needs."""

    def __init__(self, path: Path, pieces: TextPieces) -> None:
        self._path, self._pieces = path, pieces
        self._text, self._at, self._line = "", 0, 1
        self._decode = json.JSONDecoder().raw_decode

    @property
    def origin(self) -> str:
        return f"{self._path}, line {self._line}"

    def peek(self) -> str:
        """The next character that is not space, or none at the end of the file."""
        while True:
            space = _SPACE.match(self._text, self._at)
            self.skip(len(space[0]) if space else 0)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self, count: int = 1) -> None:
        self._line += self._text.count("\n", self._at, self._at + count)
        self._at += count

    def row(self, number: int | None = None) -> Row:
        origin = self.origin + (f" (row {number})" if number else "")
        value, end = self._value(origin)
        source = self._text[self._at : end]
        if not isinstance(value, dict):
            raise UserError(f"{origin} holds a {type(value).__name__}. {_REMEDY}")
        if len(source) > rows.MAX_ROW_CHARACTERS:
            raise rows.too_large(origin)
        rows.check_decoded(value, source, origin)
        self.skip(len(source))
        return Row(value, origin, len(source))

    def _value(self, origin: str) -> tuple[Any, int]:
        while True:
            try:
                return self._decode(self._text, self._at)
            except json.JSONDecodeError as error:
                # The decoder reports a string, number or escape that the buffer cuts short at its start.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if cut_short and len(self._text) - self._at > rows.MAX_ROW_CHARACTERS:
                    raise rows.too_large(origin) from None
                later = self._text.count("\n", self._at, min(error.pos, len(self._text) - 1))
                if not cut_short or not self._read_more():
                    where = f"line {self._line + later}" if later else f"character {error.pos - self._at + 1}"
                    cause = f"{error.msg.removesuffix(' at')} at {where}"
                    raise UserError(f"{origin} is not JSON: {cause}. {_REMEDY}") from None
            except RecursionError:
                raise rows.too_deep(origin) from None
            except ValueError as error:
                raise UserError(f"{origin} cannot be read ({first_line(error)}).") from None

    def _read_more(self) -> bool:
        """At least double the unread buffer, so that a long value is decoded only a few times. False at the end."""
        parts = [self._text[self._at :]]
        wanted = len(parts[0])
        for _, piece in self._pieces:
            parts.append(piece)
            if (wanted := wanted - len(piece)) < 0:
                break
        if len(parts) > 1:
            self._text, self._at = "".join(parts), 0
        return len(parts) > 1
