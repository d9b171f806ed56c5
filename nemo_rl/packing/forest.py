"""A pack as a convolution or a recurrence needs it: which row comes before which.

A recurrence has a state only at the end of what it is given, so segments are cut into *runs* wherever another
segment hangs from them. For a prompt P with completions A and B:

    segments   P A | B
    level 0    P
    level 1    A | B      each starts from the state that P ends with
"""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.packing.segments import Segments


@dataclass(frozen=True)
class Runs:
    """Consecutive ranges of rows that do not see each other."""

    lengths: tuple[int, ...]
    device: torch.device
    are_continued: bool = False  # whether their last states are needed

    @cached_property
    def host_offsets(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)])

    @cached_property
    def offsets(self) -> Tensor:
        return upload(self.host_offsets, self.device)


@dataclass(frozen=True)
class Levels:
    runs: list[Runs]
    parents: list[Tensor]  # from the second level on: which run of the level before each run continues
    order: Tensor | None  # [rows]: the rows, level after level; None if they are in that order
    inverse: Tensor | None


@dataclass(frozen=True)
class Forest:
    """All is computed on first use, so a model that has only attention pays nothing. Tensors are on `device`."""

    segments: Segments  # of the whole pack, on the host
    places: Tensor | None = None  # under context parallelism: each row's place among all ranks' rows, end to end
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    _tails: dict[int, Tensor] = field(default_factory=dict, init=False)

    @cached_property
    def runs(self) -> Runs:
        """The segments, uncut."""
        return Runs(tuple(self.segments.query_lengths), self.device)

    @cached_property
    def order(self) -> tuple[Tensor | None, Tensor | None]:
        """What brings the rows into the order of `runs`, and back."""
        return self._both_ways(None)

    def tails(self, width: int) -> Tensor | None:
        """[segments, width]: the rows of `runs` that precede each segment, and -1 before a sequence's start."""
        if self.segments.key_rows is not None and width not in self._tails:
            self._tails[width] = upload(self._before(width), self.device)
        return self._tails.get(width)

    @cached_property
    def levels(self) -> Levels:
        starts = self.segments.query_offsets.tolist()
        hangs_from = dict(zip(starts[:-1], self._before(1)[:, 0].tolist(), strict=True))
        cuts = sorted({*starts, *(row + 1 for row in hangs_from.values())})
        by_level: list[list[tuple[range, int]]] = []  # each run's rows, and its parent's place in the level before
        homes: list[tuple[int, int]] = []  # each run's level, and its place there
        for start, stop in pairwise(cuts):
            row = hangs_from.get(start, start - 1)
            level, parent = homes[bisect_right(cuts, row) - 1] if row >= 0 else (-1, -1)
            if level + 1 == len(by_level):
                by_level.append([])
            homes.append((level + 1, len(by_level[level + 1])))
            by_level[level + 1].append((range(start, stop), parent))
        rows = [torch.arange(own.start, own.stop) for level in by_level for own, _ in level]
        return Levels(
            [Runs(tuple(len(own) for own, _ in level), self.device, level is not by_level[-1]) for level in by_level],
            [upload(torch.tensor([parent for _, parent in level]), self.device) for level in by_level[1:]],
            *self._both_ways(torch.cat(rows) if len(by_level) > 1 else None),
        )

    def _before(self, width: int) -> Tensor:
        segments = self.segments
        if segments.key_rows is None:
            return torch.full((len(segments.query_lengths), width), -1)
        first = segments.key_offsets[1:] - segments.query_offsets.diff()  # the key of each segment's first own row
        keys = first[:, None] + torch.arange(-width, 0)
        return segments.key_rows[keys.clamp(min=0)].masked_fill(keys < segments.key_offsets[:-1, None], -1)

    def _both_ways(self, rows: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        if self.places is not None:
            rows = self.places if rows is None else self.places[rows]
        return (None, None) if rows is None else (upload(rows, self.device), upload(rows.argsort(), self.device))
