"""A file of prose, which is one document."""

from collections.abc import Iterator
from pathlib import Path

from nemo_rl.data import rows
from nemo_rl.data.formats.text import TextPieces
from nemo_rl.data.rows import Row


def read_prose(path: Path, pieces: TextPieces) -> Iterator[Row]:
    """Yield the file as one row with the column `text`, or as several consecutive ones if it is too long for one."""
    parts, size, line = [], 0, 1
    for _, piece in pieces:
        parts.append(piece)
        size += len(piece)
        while size > rows.MAX_ROW_CHARACTERS:
            text = "".join(parts)
            end = _last_break(text, rows.MAX_ROW_CHARACTERS)
            yield Row({"text": text[:end]}, f"{path}, line {line}", end)
            parts, size, line = [text[end:]], size - end, line + text.count("\n", 0, end)
    if size:
        yield Row({"text": "".join(parts)}, f"{path}, line {line}", size)


def _last_break(text: str, limit: int) -> int:
    """Where the last paragraph within `limit` ends; if none does, the last line or word."""
    for mark in ("\n\n", "\n", " "):
        if (at := text.rfind(mark, 0, limit)) > 0:
            return at + len(mark)
    return limit
