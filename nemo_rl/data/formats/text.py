"""Text files as editors, Windows and spreadsheets save them."""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_rl.base.streams import note
from nemo_rl.errors import UserError

type TextPieces = Iterator[tuple[int, str]]  # lines with their numbers, a long one in several pieces

_PIECE = 2**16
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_REMEDY = "set data.encoding to the file's encoding, such as cp1252 for Excel's CSV in Western Europe and the Americas"


def read_pieces(path: Path, encoding: str | None) -> TextPieces:
    """Decode a file, which may be gzipped, into numbered lines. Every line end becomes a line feed.

    Without an `encoding` the file must be UTF-8, or UTF-16 with a byte-order mark. A code page is never guessed.
    A byte-order mark comes before `encoding`, so that a run can have files of both kinds.
    """
    number, first = 1, True
    with _opened(path) as file:
        name = encoding or "utf-8"
        if file.peek(3).startswith(codecs.BOM_UTF8):
            name = "utf-8"
        elif file.peek(2).startswith(_UTF16_MARKS) and not name.startswith("utf-32"):  # whose mark begins alike
            name = "utf-16"
        to_report = is_code_page = not name.startswith("utf")
        if is_code_page and _has_utf8_letters(path):
            raise UserError(
                f"{path} is UTF-8, and data.encoding={name} would garble it. Save the run's other files as UTF-8 too, "
                "and remove data.encoding; or save this one as UTF-8 with a byte-order mark."
            )
        text = io.TextIOWrapper(file, name)
        try:
            while piece := text.readline(_PIECE):
                _refuse_binary(path, number, piece)
                if to_report and not piece.isascii():
                    _report(path, number, piece, name)
                    to_report = False
                yield number, piece.removeprefix("\ufeff") if first else piece
                number, first = number + piece.endswith("\n"), False
        except UnicodeDecodeError as error:
            # The decoder works some lines ahead of the reader.
            ahead = io.StringIO(error.object[: error.start].decode(error.encoding, "replace"), newline=None)
            _refuse_binary(path, number, line := ahead.readline())
            number += (line + ahead.read()).count("\n")
            raise UserError(
                f"{path}, line {number} is not valid {name} text. Save it as UTF-8, or {_REMEDY}."
            ) from None
        except UnicodeError as error:
            raise UserError(f"{path} is not {name} text ({error}). Save it as UTF-8, or {_REMEDY}.") from None


@contextmanager
def _opened(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file, and unpack it if its bytes are gzip. A browser may unpack a download and leave its `.gz`."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file


def _has_utf8_letters(path: Path) -> bool:
    """Whether the whole file is valid UTF-8, and is more than ASCII."""
    with _opened(path) as file, suppress(UnicodeDecodeError):
        blocks = codecs.iterdecode(iter(lambda: file.read(_PIECE), b""), "utf-8")
        return sum(not block.isascii() for block in blocks) > 0
    return False


def _refuse_binary(path: Path, number: int, piece: str) -> None:
    if number == 1 and "\0" in piece:
        raise UserError(
            f"{path} is not a text file in a known format. Save it as JSON Lines, CSV (UTF-8) or Parquet, or {_REMEDY}."
        )


def _report(path: Path, number: int, piece: str, encoding: str) -> None:
    """Show some letters in the code page that the user stated, since almost any bytes decode in a wrong one."""
    at = next(index for index, character in enumerate(piece) if not character.isascii())
    sample = piece[max(0, at - 20) : at + 40].strip()
    note(f'{path} is read as {encoding}, so that line {number} has "{sample}". If that is wrong, change data.encoding.')
