"""Text files as editors, Windows and spreadsheets save them."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import chardet

from nemo_rl.base.streams import note
from nemo_rl.errors import UserError

type TextPieces = Iterator[tuple[int, str]]  # lines with their numbers, a long one in several pieces

_PIECE = 2**16
# Among more code pages, a file with few accents would be given a wrong one.
_USUAL_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "cp1252")
_BLANK_ASCII = bytes.maketrans(bytes(range(128)), b" " * 128)
_REMEDY = "set data.encoding to the file's encoding, such as utf-8, cp1250 or utf-16-le"


def read_pieces(path: Path, encoding: str | None) -> TextPieces:
    """Decode a file, which may be gzipped, into numbered lines. Every line end becomes a line feed."""
    name = encoding or str(chardet.detect(_sample(path), include_encodings=_USUAL_ENCODINGS)["encoding"])
    name = codecs.lookup(name).name
    is_unicode = name.startswith("utf")
    to_report, number, first = not is_unicode, 1, True
    with _opened(path) as file:
        if not is_unicode and file.peek(3).startswith(codecs.BOM_UTF8):
            raise UserError(f"{path} is marked as UTF-8, so it cannot be read as {name}. Set data.encoding=utf-8.")
        text = io.TextIOWrapper(file, name)
        try:
            while piece := text.readline(_PIECE):
                _refuse_binary(path, number, piece)
                if to_report and not piece.isascii():
                    _report(path, number, piece, encoding)
                    to_report = False
                yield number, piece.removeprefix("\ufeff") if first else piece
                number, first = number + piece.endswith("\n"), False
        except UnicodeDecodeError as error:
            # The decoder works some lines ahead of the reader.
            ahead = io.StringIO(error.object[: error.start].decode(error.encoding, "replace"), newline=None)
            _refuse_binary(path, number, line := ahead.readline())
            number += (line + ahead.read()).count("\n")
            raise UserError(f"{path}, line {number} is not valid {name} text. Repair it, or {_REMEDY}.") from None
        except UnicodeError as error:
            raise UserError(f"{path} is not {name} text ({error}). Save it as UTF-8, or {_REMEDY}.") from None


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file, and unpack it if its bytes are gzip. A browser may unpack a download and leave its `.gz`."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def _sample(path: Path) -> bytes:
    """Return a character's worth of the first non-ASCII bytes, however late they come; if possible, not a lone byte.

    In a larger sample, one damaged byte would make UTF-8 look like a code page, and an opening of `%PDF` like no text.
    """
    with _opened(path) as file:
        while block := file.read(_PIECE):
            if not block.isascii():
                runs = (block + file.read(3)).translate(_BLANK_ASCII).split()
                return max(runs, key=lambda run: len(run) > 1)[:4].ljust(4)
    return b""


def _refuse_binary(path: Path, number: int, piece: str) -> None:
    if number == 1 and "\0" in piece:
        raise UserError(
            f"{path} is not a text file in a known format. Save it as JSON Lines, CSV (UTF-8) or Parquet, or {_REMEDY}."
        )


def _report(path: Path, number: int, piece: str, stated: str | None) -> None:
    at = next(index for index, character in enumerate(piece) if not character.isascii())
    how = f"is read as {stated}" if stated else "is not valid Unicode; reading it as Windows-1252"
    sample = piece[max(0, at - 20) : at + 40].strip()
    note(f'{path} {how}, so that line {number} has "{sample}". If those are the wrong letters, {_REMEDY}.')
