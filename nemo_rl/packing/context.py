"""Splitting a flat microbatch among the lanes of a context-parallel group.

Each lane computes some rows, and attends to the keys of all. All get the same number of rows. A long segment
is cut into two chunks per lane, and lane r gets the r-th from each end, which evens out the cost of attention.
Short segments, and what is left over of the long ones, are dealt out in order. So nothing is padded but the pack.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from nemo_rl.packing.layout import Layout, Segments

# A segment is long if it has at least this share of one lane's rows.
_LONG = 1 / 8


@dataclass(frozen=True)
class Piece:
    segment: int
    start: int  # counted within the segment's own rows
    stop: int


def deal(query_lengths: Sequence[int], key_lengths: Sequence[int], lanes: int) -> list[list[Piece]]:
    """The pieces of each lane. The number of rows must be a multiple of `lanes`."""
    dealt: list[list[Piece]] = [[] for _ in range(lanes)]
    loose = []
    shortest = _LONG * sum(query_lengths) / lanes
    for segment, (rows, keys) in enumerate(zip(query_lengths, key_lengths, strict=True)):
        # Each piece gathers the whole prefix again, which a segment shorter than its prefix does not repay.
        chunk = rows // (2 * lanes) if rows >= max(shortest, keys - rows) else 0
        if left_over := rows - 2 * lanes * chunk:
            loose.append(Piece(segment, 0, left_over))
        for number in range(2 * lanes if chunk else 0):
            start = left_over + number * chunk
            dealt[min(number, 2 * lanes - 1 - number)].append(Piece(segment, start, start + chunk))

    quota, taken = sum(piece.stop for piece in loose) // lanes, 0
    for piece in loose:
        start = 0
        while start < piece.stop:
            lane, used = divmod(taken, quota)
            count = min(piece.stop - start, quota - used)
            dealt[lane].append(Piece(piece.segment, start, start + count))
            start, taken = start + count, taken + count
    return dealt


def localise(layout: Layout, lanes: int, lane: int) -> Layout:
    """One lane's part. Its key rows refer to the rows of all lanes, laid end to end in the lanes' order."""
    if lanes == 1:
        return layout
    whole = layout.segments
    assert whole is not None
    dealt = deal(whole.query_lengths, whole.key_lengths, lanes)
    starts, key_starts = whole.query_offsets.tolist(), whole.key_offsets.tolist()
    order = torch.cat([starts[p.segment] + torch.arange(p.start, p.stop) for pieces in dealt for p in pieces])
    gathered, width = order.argsort(), len(order) // lanes  # where each row of the pack goes
    key_rows = gathered if whole.key_rows is None else gathered[whole.key_rows]

    def keys(piece: Piece) -> torch.Tensor:
        unseen = whole.query_lengths[piece.segment] - piece.stop
        return key_rows[key_starts[piece.segment] : key_starts[piece.segment + 1] - unseen]

    def own(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Which of these rows of the pack this lane has, and where."""
        which = (gathered[rows] // width == lane).nonzero()[:, 0]
        return which, gathered[rows[which]] % width

    rows, (targets, sources) = order.view(lanes, width)[lane], own(layout.sources)
    members, member_rows = own(layout.members[1])
    return Layout(
        layout.tokens[:, rows],
        layout.positions[:, rows],
        Segments.of([piece.stop - piece.start for piece in dealt[lane]], list(map(keys, dealt[lane])), gather=True),
        sources,
        layout.labels[targets],
        (layout.members[0][members], member_rows),
        targets,
    )
