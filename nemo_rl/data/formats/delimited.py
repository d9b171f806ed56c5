"""CSV and TSV. Every cell is text, so `007` and `NA` stay what they are."""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from nemo_rl.base.streams import note
from nemo_rl.data import rows
from nemo_rl.data.formats.text import TextPieces
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError

HEADER_SEARCH_LINES = 30
_DELIMITERS = ",;\t|"
_WORDS_IN_A_NAME = 3
# The cells of a spreadsheet's row of totals, joined by spaces.
_TOTALS = re.compile(r"(grand )?(totals?|sum):?\s+[-+]?\d[-+\d.,\s]*", re.IGNORECASE)


@dataclass(frozen=True)
class _Header:
    line: int  # counted from 0
    delimiter: str
    cells: list[str]

    @property
    def padded(self) -> bool:
        """Whether the writer put a space after each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def is_table(opening: list[str], known_columns: Collection[str], lone_columns: Collection[str]) -> bool:
    """Whether lines, the first of which is not blank, are a header and its rows, and not prose.

    A table of one column looks like any prose under a title, so it counts only if named in `lone_columns`.
    """
    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    if not (header := _find_header(opening, known_columns, _DELIMITERS)):
        return False
    names = [name for cell in header.cells if (name := cell.strip(' "').lower())]
    known, on_top = len({*names} & {*known_columns}), header.line == 0
    below = csv.reader(opening[header.line + 1 :], delimiter=header.delimiter, skipinitialspace=header.padded)
    fits = [len(cells) == len(header.cells) for cells in below if "".join(cells).strip()]
    all_fit, most_fit = bool(fits) and all(fits), 2 * sum(fits) > len(fits)
    if len(names) < 2:
        is_title = not opening[0].islower() and any(map(str.isspace, opening[1:2]))
        return on_top and all_fit and not is_title and any(name in lone_columns for name in names)
    if header.delimiter == "|" and not header.cells[0].strip():  # Markdown
        return False
    if header.delimiter != "\t" and any(cell.startswith(" ") for cell in header.cells[1:]):  # as in a sentence
        return (known > 1 and most_fit) or (known == 1 and on_top and all_fit)
    if known:
        return on_top or all_fit or (known > 1 and most_fit)
    return most_fit and (header.delimiter == "\t" or all(len(name.split()) <= _WORDS_IN_A_NAME for name in names))


def read_delimited(path: Path, pieces: TextPieces, known_columns: Collection[str], keep_totals: bool) -> Iterator[Row]:
    """Yield a table's rows. `known_columns`, in lower case, tell the header from a title above it."""
    csv.field_size_limit(rows.MAX_ROW_CHARACTERS)
    lines = _lines(path, pieces)
    opening = list(islice(lines, HEADER_SEARCH_LINES))
    if not (header := _find_header(opening, known_columns, "\t,;|" if ".tsv" in path.name.lower() else _DELIMITERS)):
        return
    if any(line.strip(' \n,;\t"') and not line.startswith("sep=") for line in opening[: header.line]):
        note(f"{path} has its header in line {header.line + 1}; skipping the lines above.")
    names: list[str] = []
    totals = None  # where the last row is, if it looks like one of totals
    for number, cells in _records(path, chain(opening[header.line :], lines), header):
        origin, stripped = f"{path}, line {number}", [cell.strip() for cell in cells]
        if not names:
            names = _distinct(stripped, origin)
        elif any(stripped) and stripped != names:  # joined files repeat the header
            totals = origin if len(names) > 1 and _TOTALS.fullmatch(" ".join(stripped).strip()) else None
            yield _row(names, cells, header.delimiter, origin)
    if totals and not keep_totals:
        raise UserError(f"{totals} is a row of totals, which would be trained on like any other. Remove it.")


def _records(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """The cells of each record, with the number of its first line."""
    taken: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(noted(), delimiter=header.delimiter, skipinitialspace=header.padded, strict=True)
    number, tabs = header.line + 1, len(header.cells) - 1 if header.delimiter == "\t" else 0
    while True:
        failure = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            failure = str(error)
        # Many writers of TSV quote nothing. Then a quote is text, and each line is a whole row.
        if tabs and (failure or len(taken) > 1) and all(line.count("\t") == tabs for line in taken):
            yield from enumerate((line.removesuffix("\n").split("\t") for line in taken), number)
        elif failure and "field limit" in failure:
            raise rows.too_large(f"{path}, line {number}")
        elif failure:
            raise UserError(
                f"{path}, line {number} has a stray or unclosed quote ({failure}). "
                'Put the cell in quotes, and write " inside as "".'
            )
        else:
            yield number, cells
        number += len(taken)
        taken.clear()


def _lines(path: Path, pieces: TextPieces) -> Iterator[str]:
    parts, size = [], 0
    for number, piece in pieces:
        parts.append(piece)
        if (size := size + len(piece)) > rows.MAX_ROW_CHARACTERS:
            raise rows.too_large(f"{path}, line {number}")
        if piece.endswith("\n"):
            yield "".join(parts).removeprefix("\ufeff")
            parts, size = [], 0
    if parts:
        yield "".join(parts)


def _find_header(lines: list[str], known: Collection[str], delimiters: str) -> _Header | None:
    """Choose as header the first line with a known column name, or else the first line that is not blank."""
    candidates = [
        _Header(number, delimiter, next(csv.reader([line], delimiter=delimiter)))
        for number, line in enumerate(lines)
        if line.strip() and not line.startswith("sep=")
        for delimiter in delimiters
    ]

    def rank(header: _Header) -> tuple[bool, int, int, int]:
        names = [cell.strip(' "').lower() for cell in header.cells]
        is_title = len(names) > 1 and not any(names[1:])  # a spreadsheet pads one with empty cells
        count = len({*names} & {*known})
        return count > 0 and not is_title, -header.line, count, len(names)

    return max(candidates, key=rank, default=None)


def _distinct(names: list[str], origin: str) -> list[str]:
    seen = set()
    for name in filter(None, map(str.lower, names)):
        if name in seen:
            raise UserError(f"{origin} names the column {name!r} twice. Rename one.")
        seen.add(name)
    return names


def _row(names: list[str], cells: list[str], delimiter: str, origin: str) -> Row:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise UserError(
            f"{origin} has {len(cells)} cells, but the header has {len(names)}. "
            f"Put a cell that holds {delimiter!r} in quotes."
        )
    if (size := sum(map(len, cells))) > rows.MAX_ROW_CHARACTERS:
        raise rows.too_large(origin)
    columns = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return Row(columns, origin, size, delimiter=delimiter)
