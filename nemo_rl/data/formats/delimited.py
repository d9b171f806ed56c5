"""Reading CSV and TSV, with their delimiter and header line found from the text.

Every cell is text, so `007` and `NA` stay what they are.
"""

import csv
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from nemo_rl.base.streams import note
from nemo_rl.compat.python_parsers import is_field_too_large
from nemo_rl.data.formats.text import BYTE_ORDER_MARK, TextPieces
from nemo_rl.data.rows import MAX_ROW_CHARACTERS, Row, too_large
from nemo_rl.errors import UserError

HEADER_SEARCH_LINES = 30  # the header must be within this many lines of a file's start

# The delimiters to try, in order of preference.
_DELIMITERS = ",;\t|"
_TSV_DELIMITERS = "\t,;|"
_DELIMITER_HINT = "sep="  # begins a line with which some programs tell Excel the delimiter
_MAX_WORDS_IN_NAME = 3  # a cell with more words looks like prose, and not like a column's name
# The cells of a spreadsheet's row of totals, joined by spaces.
_TOTALS = re.compile(r"(grand )?(totals?|sum):?\s+[-+]?\d[-+\d.,\s]*", re.IGNORECASE)


@dataclass(frozen=True)
class TableOptions:
    """What a job expects of a table. Column names are in lower case."""

    known_columns: Collection[str] = ()  # expected names, which tell the header from a title above it
    lone_columns: Collection[str] = ()  # a .txt file with only one column is a table if the column's name is here
    keep_totals: bool = False  # whether a last row that looks like a spreadsheet's totals is data
    # Take a first line of several names as the header, even if only a later line has a known name.
    allow_any_header: bool = False


@dataclass(frozen=True)
class _Header:
    """A line that may be the header, split at one of the possible delimiters."""

    line_index: int
    delimiter: str
    cells: list[str]

    @property
    def names(self) -> list[str]:
        """The cells that are not empty, in lower case."""
        names = (cell.strip(' "').lower() for cell in self.cells)
        return [name for name in names if name]

    @property
    def is_padded(self) -> bool:
        """Whether the writer put a space after each delimiter."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])

    def count_known(self, known_columns: Collection[str]) -> int:
        return len(set(self.names).intersection(known_columns))


def is_table(opening_lines: list[str], options: TableOptions) -> bool:
    """Whether a file's opening lines, the first of which is not blank, are a header and its rows, and not prose."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    header = _find_header(opening_lines, options, _DELIMITERS)
    if not header:
        return False
    names = header.names
    known_count = header.count_known(options.known_columns)
    is_first_line = header.line_index == 0

    # A row fits if it has as many cells as the header.
    lines_below = opening_lines[header.line_index + 1 :]
    rows_below = csv.reader(lines_below, delimiter=header.delimiter, skipinitialspace=header.is_padded)
    fits = [len(cells) == len(header.cells) for cells in rows_below if "".join(cells).strip()]
    all_fit = bool(fits) and all(fits)
    most_fit = 2 * sum(fits) > len(fits)

    if len(names) < 2:  # a table of one column looks like any prose under a title
        is_title = not opening_lines[0].islower() and any(map(str.isspace, opening_lines[1:2]))
        return is_first_line and all_fit and not is_title and any(name in options.lone_columns for name in names)
    is_markdown = header.delimiter == "|" and not header.cells[0].strip()
    if is_markdown:
        return False
    is_spaced_like_a_sentence = header.delimiter != "\t" and any(cell.startswith(" ") for cell in header.cells[1:])
    if is_spaced_like_a_sentence:
        return (known_count > 1 and most_fit) or (known_count == 1 and is_first_line and all_fit)
    if known_count:
        return is_first_line or all_fit or (known_count > 1 and most_fit)
    has_short_names = all(len(name.split()) <= _MAX_WORDS_IN_NAME for name in names)
    return most_fit and (header.delimiter == "\t" or has_short_names)


def read_delimited(path: Path, pieces: TextPieces, options: TableOptions) -> Iterator[Row]:
    """Yield a table's rows, skipping a title above the header, empty rows and repeated headers."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    lines = _whole_lines(path, pieces)
    opening_lines = list(islice(lines, HEADER_SEARCH_LINES))
    header = _find_header(opening_lines, options, _TSV_DELIMITERS if ".tsv" in path.name.lower() else _DELIMITERS)
    if not header:
        return
    lines_above = opening_lines[: header.line_index]
    if any(line.strip(' \n,;\t"') and not line.startswith(_DELIMITER_HINT) for line in lines_above):
        note(f"{path} has its header in line {header.line_index + 1}; skipping the lines above.")

    names: list[str] = []
    totals_origin = None  # set if the latest row looks like a row of totals
    for line_number, cells in _records(path, chain(opening_lines[header.line_index :], lines), header):
        origin = f"{path}, line {line_number}"
        stripped = [cell.strip() for cell in cells]
        if not names:
            _check_distinct(stripped, origin)
            names = stripped
        elif any(stripped) and stripped != names:  # concatenated files repeat the header
            is_like_totals = len(names) > 1 and _TOTALS.fullmatch(" ".join(stripped).strip())
            totals_origin = origin if is_like_totals else None
            yield _make_row(names, cells, header.delimiter, origin)
    if totals_origin and not options.keep_totals:
        raise UserError(f"{totals_origin} is a row of totals, which would be trained on like any other. Remove it.")


def _records(path: Path, lines: Iterator[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the number of the first line and the cells of each record, starting with the header."""
    record_lines: list[str] = []  # the lines that the reader has taken for the current record

    def tracked_lines() -> Iterator[str]:
        for line in lines:
            record_lines.append(line)
            yield line

    reader = csv.reader(tracked_lines(), delimiter=header.delimiter, skipinitialspace=header.is_padded, strict=True)
    line_number = header.line_index + 1
    tabs_per_row = len(header.cells) - 1 if header.delimiter == "\t" else 0
    while True:
        failure = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            failure = error

        # Many writers of TSV quote nothing. Then a quote is text, and each line is a whole row.
        met_a_quote = failure or len(record_lines) > 1
        if tabs_per_row and met_a_quote and all(line.count("\t") == tabs_per_row for line in record_lines):
            for offset, line in enumerate(record_lines):
                yield line_number + offset, line.removesuffix("\n").split("\t")
        elif failure and is_field_too_large(failure):
            raise too_large(f"{path}, line {line_number}")
        elif failure:
            raise UserError(
                f"{path}, line {line_number} has a stray or unclosed quote ({failure}). "
                'Put the cell in quotes, and write " inside as "".'
            )
        else:
            yield line_number, cells
        line_number += len(record_lines)
        record_lines.clear()


def _whole_lines(path: Path, pieces: TextPieces) -> Iterator[str]:
    """Join the pieces of each line."""
    parts = []
    size = 0
    for line_number, piece in pieces:
        parts.append(piece)
        size += len(piece)
        if size > MAX_ROW_CHARACTERS:
            raise too_large(f"{path}, line {line_number}")
        if piece.endswith("\n"):
            yield "".join(parts).removeprefix(BYTE_ORDER_MARK)
            parts = []
            size = 0
    if parts:
        yield "".join(parts)


def _find_header(lines: list[str], options: TableOptions, delimiters: str) -> _Header | None:
    """Choose the header line and its best delimiter.

    The header is the first line with a known column name, or else the first line that is not blank.
    """
    candidates = []
    for index, line in enumerate(lines):
        if line.strip() and not line.startswith(_DELIMITER_HINT):
            for delimiter in delimiters:
                candidates.append(_Header(index, delimiter, next(csv.reader([line], delimiter=delimiter))))

    def rank(header: _Header) -> tuple[bool, int, int, int]:
        known_count = header.count_known(options.known_columns)
        # A spreadsheet pads a title with empty cells.
        is_title = len(header.cells) > 1 and not any(cell.strip(' "') for cell in header.cells[1:])
        is_plausible = known_count > 0 and not is_title
        if options.allow_any_header:
            is_plausible = len(header.names) > 1 and (known_count > 0 or header.line_index == candidates[0].line_index)
        return is_plausible, -header.line_index, known_count, len(header.cells)

    return max(candidates, key=rank, default=None)


def _check_distinct(names: list[str], origin: str) -> None:
    seen = set()
    for name in filter(None, map(str.lower, names)):
        if name in seen:
            raise UserError(f"{origin} names the column {name!r} twice. Rename one.")
        seen.add(name)


def _make_row(names: list[str], cells: list[str], delimiter: str, origin: str) -> Row:
    if any(cell.strip() for cell in cells[len(names) :]):
        raise UserError(
            f"{origin} has {len(cells)} cells, but the header has {len(names)}. "
            f"Put a cell that holds {delimiter!r} in quotes."
        )
    size = sum(map(len, cells))
    if size > MAX_ROW_CHARACTERS:
        raise too_large(origin)
    columns = {name: cell for name, cell in zip(names, cells, strict=False) if name}
    return Row(columns, origin, size, delimiter=delimiter)
