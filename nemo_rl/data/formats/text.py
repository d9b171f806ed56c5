"""Text files as editors, Windows and spreadsheets save them."""

import codecs
import gzip
import io
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from nemo_rl.errors import UserError

_PIECE = 2**16
# Bytes that are not UTF-8 are read as these surrogates.
_BAD_BYTE = re.compile("[\udc80-\udcff]")
_GOOD_CHARACTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# In Western European text accents are sparse. In Cyrillic, Greek or East Asian code pages they come in runs.
_OTHER_SCRIPT = re.compile("[\udca1-\udcff]{4}|[\udc81-\udc84]\\w?[\udc81-\udc84]")


def pieces(path: Path) -> Iterator[tuple[int, str]]:
    """The file's lines with their numbers, a long one in several pieces. Every line end becomes a line feed.

    The file may be gzipped. It is UTF-8, UTF-16 with a byte-order mark or, if its first accent says so,
    Windows-1252.
    """
    with path.open("rb") as file:
        raw = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        utf16 = raw.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        text = io.TextIOWrapper(raw, "utf-16" if utf16 else "utf-8-sig", errors="surrogateescape")
        number, is_unicode = 1, None
        while piece := text.readline(_PIECE):
            if number == 1 and "\0" in piece:
                raise UserError(
                    f"{path} is not a text file in a known format. Save it as JSON Lines, CSV (UTF-8) or Parquet."
                )
            if not piece.isascii():
                bad = _BAD_BYTE.search(piece)
                if is_unicode is None and not (is_unicode := not bad):
                    print(f"Note: {path} is not UTF-8; reading it as Windows-1252.", file=sys.stderr)
                if bad or not is_unicode:
                    piece = _as_windows_1252(piece, allowed=not is_unicode, origin=f"{path}, line {number}")
            yield number, piece
            number += piece.endswith("\n")


def _as_windows_1252(piece: str, allowed: bool, origin: str) -> str:
    if allowed and not _GOOD_CHARACTER.search(piece) and not _OTHER_SCRIPT.search(piece):
        with suppress(UnicodeError):
            return piece.encode(errors="surrogateescape").decode("cp1252")
    raise UserError(f"{origin} is not valid Unicode text. Save the file as UTF-8.")
