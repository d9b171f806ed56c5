"""Decoding text files as editors, Windows and spreadsheets save them, and reading a file of prose as a document.

The readers of JSON and CSV take their text from `read_pieces` too.
"""

import codecs
import gzip
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_rl.base.streams import note
from nemo_rl.data.rows import MAX_ROW_CHARACTERS, Row
from nemo_rl.errors import UserError

# A file's lines, each with its line number. A long line comes in several pieces with the same number.
type TextPieces = Iterator[tuple[int, str]]

BYTE_ORDER_MARK = "\ufeff"

_PIECE_SIZE = 2**16  # the most characters, or bytes, to read at once
_GZIP_MAGIC = b"\x1f\x8b"
_UTF16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_REMEDY = "set data.encoding to the file's encoding, such as cp1252 for Excel's CSV in Western Europe and the Americas"


def read_pieces(path: Path, configured_encoding: str | None) -> TextPieces:
    """Decode a file, which may be gzipped, into numbered lines. Every line end becomes a line feed.

    Unless an encoding is configured, the file must be UTF-8, or UTF-16 with a byte-order mark. A legacy code page,
    such as cp1252, is never guessed. A byte-order mark overrides the configured encoding, so that a run can mix Unicode
    files with files in a code page.
    """
    with _open_unzipped(path) as file:
        encoding = configured_encoding or "utf-8"
        if file.peek(3).startswith(codecs.BOM_UTF8):
            encoding = "utf-8"
        elif file.peek(2).startswith(_UTF16_MARKS) and not encoding.startswith("utf-32"):  # its mark starts alike
            encoding = "utf-16"
        is_code_page = not encoding.startswith("utf")
        if is_code_page and _is_utf8_beyond_ascii(path):
            raise UserError(
                f"{path} is UTF-8, and data.encoding={encoding} would garble it. Save the run's other files as UTF-8 "
                "too, and remove data.encoding; or save this one as UTF-8 with a byte-order mark."
            )

        text = io.TextIOWrapper(file, encoding)
        line_number = 1
        is_first_piece = True
        needs_sample = is_code_page
        try:
            while piece := text.readline(_PIECE_SIZE):
                _refuse_binary(path, line_number, piece)
                if needs_sample and not piece.isascii():
                    _show_sample(path, line_number, piece, encoding)
                    needs_sample = False
                yield line_number, piece.removeprefix(BYTE_ORDER_MARK) if is_first_piece else piece
                is_first_piece = False
                if piece.endswith("\n"):
                    line_number += 1
        except UnicodeDecodeError as error:
            # The decoder works some lines ahead of the reader, so count the lines before the bad byte.
            decoded = error.object[: error.start].decode(error.encoding, "replace")
            lines_ahead = io.StringIO(decoded, newline=None).read().split("\n")
            _refuse_binary(path, line_number, lines_ahead[0])
            line_number += len(lines_ahead) - 1
            raise UserError(
                f"{path}, line {line_number} is not valid {encoding} text. Save it as UTF-8, or {_REMEDY}."
            ) from None
        except UnicodeError as error:
            raise UserError(f"{path} is not {encoding} text ({error}). Save it as UTF-8, or {_REMEDY}.") from None


@contextmanager
def _open_unzipped(path: Path) -> Iterator[io.BufferedReader | gzip.GzipFile]:
    """Open a file, and unpack it if its bytes are gzip. A browser may unpack a download and leave its `.gz`."""
    with path.open("rb") as file:
        yield gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file


def _is_utf8_beyond_ascii(path: Path) -> bool:
    """Whether the whole file is valid UTF-8, and has a character that is not ASCII."""
    with _open_unzipped(path) as file, suppress(UnicodeDecodeError):
        blocks = codecs.iterdecode(iter(lambda: file.read(_PIECE_SIZE), b""), "utf-8")
        return sum(not block.isascii() for block in blocks) > 0  # unlike `any`, this decodes to the end
    return False


def _refuse_binary(path: Path, line_number: int, piece: str) -> None:
    if line_number == 1 and "\0" in piece:
        raise UserError(
            f"{path} is not a text file in a known format. Save it as JSON Lines, CSV (UTF-8) or Parquet, or {_REMEDY}."
        )


def _show_sample(path: Path, line_number: int, piece: str, encoding: str) -> None:
    """Print a sample of decoded text for the user to check, since almost any bytes decode in a wrong code page."""
    position = next(index for index, character in enumerate(piece) if not character.isascii())
    sample = piece[max(0, position - 20) : position + 40].strip()
    note(
        f'{path} is read as {encoding}, so that line {line_number} has "{sample}". If that is wrong, change '
        "data.encoding."
    )


def read_prose(path: Path, pieces: TextPieces) -> Iterator[Row]:
    """Yield a file as one row with the column `text`, or as several consecutive rows if it is too long for one."""
    parts = []
    size = 0
    first_line = 1
    for _, piece in pieces:
        parts.append(piece)
        size += len(piece)
        while size > MAX_ROW_CHARACTERS:
            text = "".join(parts)
            end = _last_break(text, MAX_ROW_CHARACTERS)
            yield Row({"text": text[:end]}, f"{path}, line {first_line}", size=end)
            parts = [text[end:]]
            size -= end
            first_line += text.count("\n", 0, end)
    if size:
        yield Row({"text": "".join(parts)}, f"{path}, line {first_line}", size)


def _last_break(text: str, limit: int) -> int:
    """Find the end of the last paragraph within `limit` characters, or else of the last line or word."""
    for separator in ("\n\n", "\n", " "):
        position = text.rfind(separator, 0, limit)
        if position > 0:
            return position + len(separator)
    return limit
