"""Printing a table so that it fits the terminal, and nothing is cut off."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len, chop_cells, set_cell_size
from rich.console import Console

from nemo_rl.base.streams import printable

_GAP = "  "
_CONTINUED = "(continued)"
_NARROWEST = 40  # a narrower terminal wraps the lines itself
_SHARE_OF_LABELS = 0.6  # of the width, unless the whole table fits


def print_table(title: str, headings: Sequence[Sequence[str]], rows: Sequence[tuple[str, Sequence[str]]]) -> None:
    """Print a table, and an empty line after it.

    Columns that do not fit the terminal continue below, with the rows' labels repeated. A long label gets a line to
    itself, and a long cell is wrapped. Without a terminal, the width is 80.

    Args:
        title: It stands above the labels.
        headings: For each column, the lines of its heading.
        rows: Each row's label, and its cell in each column.
    """
    width = max(Console().width, _NARROWEST)
    headings = [[printable(line) for line in heading] for heading in headings]
    labels = [_GAP + printable(label) for label, _ in rows]
    cells = [[printable(cell) for cell in row] for _, row in rows]

    widths = [max(map(cell_len, [*heading, *(row[n] for row in cells)])) for n, heading in enumerate(headings)]
    room_for_labels = max(width - sum(widths) - len(_GAP) * len(widths), width * _SHARE_OF_LABELS)
    label_width = max(
        [len(title), len(_CONTINUED), *(length for length in map(cell_len, labels) if length <= room_for_labels)]
    )
    widths = [max(1, min(column_width, width - label_width - len(_GAP))) for column_width in widths]

    for block in _blocks(widths, room=width - label_width):
        block_widths = [label_width, *(widths[n] for n in block)]
        wrapped = [[piece for line in headings[n] for piece in chop_cells(line, widths[n])] for n in block]
        height = max(1, *map(len, wrapped))
        corner = [_CONTINUED if block.start else title]
        _print_row([[""] * (height - len(lines)) + lines for lines in (corner, *wrapped)], block_widths)
        for label, row in zip(labels, cells, strict=True):
            is_long = cell_len(label) > label_width
            if is_long:
                print(label)
            _print_row([["" if is_long else label], *(chop_cells(row[n], widths[n]) for n in block)], block_widths)
        print(flush=True)


def _blocks(widths: Sequence[int], room: int) -> Iterator[range]:
    """Split the columns into ranges that each fit into `room`."""
    start = used = 0
    for column, width in enumerate(widths):
        if column > start and used + len(_GAP) + width > room:
            yield range(start, column)
            start, used = column, 0
        used += len(_GAP) + width
    if widths:
        yield range(start, len(widths))


def _print_row(lines_by_column: Sequence[Sequence[str]], widths: Sequence[int]) -> None:
    for line in zip_longest(*lines_by_column, fillvalue=""):
        print(_GAP.join(set_cell_size(text, width) for text, width in zip(line, widths, strict=True)).rstrip())
