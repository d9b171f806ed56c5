"""Splitting a flat microbatch among the ranks of a context-parallel group.

Each rank computes some rows, and attends to the keys of all. All get the same number of rows. A long segment
is cut into two chunks per rank, and rank r gets the r-th from each end, which evens out the cost of attention.
Short segments, and what is left over of the long ones, are dealt out in order. So nothing is padded but the pack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nemo_rl.packing.forest import Forest
from nemo_rl.packing.layout import Layout
from nemo_rl.packing.segments import Segments

# A segment is long if it has at least this share of one rank's rows.
_LONG = 1 / 8


@dataclass(frozen=True)
class RowRange:
    segment: int
    start: int  # counted within the segment's own rows
    stop: int


def split_rows(query_lengths: Sequence[int], key_lengths: Sequence[int], ranks: int) -> list[list[RowRange]]:
    """Assign ranges of the segments' rows to each rank. The number of rows must be a multiple of `ranks`."""
    by_rank: list[list[RowRange]] = [[] for _ in range(ranks)]
    loose = []
    shortest = _LONG * sum(query_lengths) / ranks
    for segment, (rows, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        # Each piece gathers the whole prefix again, which a segment shorter than its prefix does not repay.
        chunk = rows // (2 * ranks) if rows >= max(shortest, keys - rows) else 0
        if left_over := rows - 2 * ranks * chunk:
            loose.append(RowRange(segment, 0, left_over))
        for number in range(2 * ranks if chunk else 0):
            start = left_over + number * chunk
            by_rank[min(number, 2 * ranks - 1 - number)].append(RowRange(segment, start, start + chunk))

    quota, taken = sum(piece.stop for piece in loose) // ranks, 0
    for piece in loose:
        start = 0
        while start < piece.stop:
            rank, used = divmod(taken, quota)
            count = min(piece.stop - start, quota - used)
            by_rank[rank].append(RowRange(piece.segment, start, start + count))
            start, taken = start + count, taken + count
    return by_rank


def localise(layout: Layout, ranks: int, rank: int) -> Layout:
    """Cut out one rank's layout. Its key rows index the rows of all ranks, laid end to end in rank order."""
    if ranks == 1:
        return layout
    whole = layout.segments
    assert whole is not None
    by_rank = split_rows(whole.query_lengths, whole.key_lengths, ranks)
    starts, key_starts = whole.query_offsets.tolist(), whole.key_offsets.tolist()
    order = torch.cat([starts[p.segment] + torch.arange(p.start, p.stop) for pieces in by_rank for p in pieces])
    gathered, width = order.argsort(), len(order) // ranks  # where each row of the pack goes
    key_rows = gathered if whole.key_rows is None else gathered[whole.key_rows]

    def keys(piece: RowRange) -> torch.Tensor:
        unseen = whole.query_lengths[piece.segment] - piece.stop
        return key_rows[key_starts[piece.segment] : key_starts[piece.segment + 1] - unseen]

    def own(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Which of these rows of the pack this rank has, and where."""
        which = (gathered[rows] // width == rank).nonzero()[:, 0]
        return which, gathered[rows[which]] % width

    rows, (targets, sources) = order.view(ranks, width)[rank], own(layout.sources)
    members, member_rows = own(layout.members[1])
    return Layout(
        layout.tokens[:, rows],
        layout.positions[:, rows],
        Segments.of([piece.stop - piece.start for piece in by_rank[rank]], list(map(keys, by_rank[rank])), gather=True),
        Forest(whole, gathered),
        sources,
        layout.ids[targets],
        (layout.members[0][members], member_rows),
        None if layout.experts is None else layout.experts[:, rows],
        targets,
    )
