"""The structure of a packed microbatch, for the operators that mix tokens.

A packed microbatch has one *row* per computed token, and one *segment* per sequence. A segment holds the tokens that
its sequence does not share with the previous sequence, and continues the last shared token. So the segments form a
forest. Take a prompt P with the completions A and B:

    rows (queries)   P A | B
    keys             P A | P B

`Segments` is the form for attention: each segment attends causally to its keys, with the two aligned at their ends.

`Forest` is the form for convolutions and recurrences. A recurrence returns only the state at the end of its input, so
segments are cut into *runs* wherever another segment branches off, and the runs are computed level by level:

    level 0    P
    level 1    A | B      each starts from the state that P ends with
"""

from bisect import bisect_right
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from nemo_rl.base.upload import upload


@dataclass(frozen=True)
class Segments:
    """The queries and keys of each segment. Lengths stay on the host, so that reading them never waits for a GPU."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor  # [segments + 1], int32
    key_offsets: Tensor  # [segments + 1], int32
    key_rows: Tensor | None  # [keys]: the row of each key; None if nothing is shared, so that keys are the rows

    @classmethod
    def of(cls, query_lengths: list[int], keys: list[Tensor], gather: bool) -> Self:
        """Build the segments from each one's number of queries and, in `keys`, the rows of its keys.

        With `gather`, attention looks its keys up by row. Without it, a segment's keys must be exactly its rows.
        """
        key_lengths = [len(rows) for rows in keys]
        key_rows = torch.cat(keys) if gather else None
        return cls(query_lengths, key_lengths, _offsets(query_lengths), _offsets(key_lengths), key_rows)

    def in_chunks(self, size: int) -> Self:
        """The segments for chunked attention, which restarts every `size` positions. Tensors must be on the host."""
        key_rows = torch.arange(sum(self.key_lengths)) if self.key_rows is None else self.key_rows
        query_lengths = []
        keys = []
        for query_length, segment_keys in zip(self.query_lengths, key_rows.split(self.key_lengths), strict=True):
            end = len(segment_keys)
            first_query = end - query_length  # its position in the sequence
            next_chunk = first_query - first_query % size + size
            for start, stop in pairwise([first_query, *range(next_chunk, end, size), end]):
                query_lengths.append(stop - start)
                keys.append(segment_keys[start - start % size : stop])
        return self.of(query_lengths, keys, gather=self.key_rows is not None)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            query_offsets=upload(self.query_offsets, device),
            key_offsets=upload(self.key_offsets, device),
            key_rows=None if self.key_rows is None else upload(self.key_rows, device),
        )


@dataclass(frozen=True)
class ImageBlock:
    """An unbroken run of placeholder tokens. In some models they all attend to each other, and not only backwards."""

    queries: Tensor  # the run's rows; under context parallelism, those that this rank has
    positions: Tensor  # their places in the sequence
    keys: Tensor  # the rows of the sequence's tokens, up to the end of the run

    def to(self, device: torch.device) -> "ImageBlock":
        return ImageBlock(upload(self.queries, device), upload(self.positions, device), upload(self.keys, device))


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)


@dataclass(frozen=True)
class Runs:
    """Consecutive ranges of rows, which a convolution or a recurrence computes independently of each other."""

    lengths: tuple[int, ...]
    device: torch.device
    are_continued: bool = False  # whether the runs' last states are needed

    @cached_property
    def host_offsets(self) -> Tensor:
        return torch.tensor([0, *accumulate(self.lengths)])

    @cached_property
    def offsets(self) -> Tensor:
        return upload(self.host_offsets, self.device)


@dataclass(frozen=True)
class Levels:
    """The runs of a forest, grouped by their depth in it."""

    runs: list[Runs]  # one entry per level
    parents: list[Tensor]  # from the second level on: the run of the previous level that each run continues
    order: Tensor | None  # [rows]: the rows, level after level; None if they already are in that order
    inverse: Tensor | None  # [rows]: the inverse of `order`


@dataclass(frozen=True)
class Forest:
    """Tells convolutions and recurrences which row of a packed microbatch precedes which.

    Everything is computed on first use, so a model with only attention pays nothing. Returned tensors are on `device`.
    """

    segments: Segments  # of the whole microbatch, on the host
    # Under context parallelism: the index of each row when the rows of all ranks are concatenated.
    gathered_index: Tensor | None = None
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    _tails: dict[int, Tensor] = field(default_factory=dict, init=False)  # the results of `tails`, by width

    @cached_property
    def runs(self) -> Runs:
        """The uncut segments, for a convolution."""
        return Runs(tuple(self.segments.query_lengths), self.device)

    @cached_property
    def order(self) -> tuple[Tensor | None, Tensor | None]:
        """The permutation that brings the rows into the order of `runs`, and its inverse. None if none is needed."""
        return self._permutation_and_inverse(None)

    def tails(self, width: int) -> Tensor | None:
        """[segments, width]: the rows that precede each segment, with -1 before a sequence's start.

        Rows are numbered in the order of `runs`. Returns None if no prefix is shared.
        """
        if self.segments.key_rows is not None and width not in self._tails:
            self._tails[width] = upload(self._preceding_rows(width), self.device)
        return self._tails.get(width)

    @cached_property
    def levels(self) -> Levels:
        """The segments cut at every branch, for a recurrence."""
        offsets = self.segments.query_offsets.tolist()
        row_before_segment = dict(zip(offsets[:-1], self._preceding_rows(1)[:, 0].tolist(), strict=True))
        cuts = sorted({*offsets, *(row + 1 for row in row_before_segment.values())})

        rows_by_level: list[list[range]] = []  # the rows of each run
        parents_by_level: list[list[int]] = []  # the index of each run's parent in the previous level
        run_locations: list[tuple[int, int]] = []  # (level, index in the level) of each run, in the order of `cuts`
        for start, stop in pairwise(cuts):
            previous_row = row_before_segment.get(start, start - 1)
            parent_level, parent = -1, -1
            if previous_row >= 0:
                parent_level, parent = run_locations[bisect_right(cuts, previous_row) - 1]
            level = parent_level + 1
            if level == len(rows_by_level):
                rows_by_level.append([])
                parents_by_level.append([])
            run_locations.append((level, len(rows_by_level[level])))
            rows_by_level[level].append(range(start, stop))
            parents_by_level[level].append(parent)

        runs = []
        ordered_rows = []
        for level, ranges in enumerate(rows_by_level):
            runs.append(Runs(tuple(map(len, ranges)), self.device, are_continued=level + 1 < len(rows_by_level)))
            ordered_rows += [torch.arange(rows.start, rows.stop) for rows in ranges]
        parents = [upload(torch.tensor(indices), self.device) for indices in parents_by_level[1:]]
        order, inverse = self._permutation_and_inverse(torch.cat(ordered_rows) if len(runs) > 1 else None)
        return Levels(runs, parents, order, inverse)

    def _preceding_rows(self, width: int) -> Tensor:
        """[segments, width]: the rows that precede each segment, as in `tails`, but on the host and never None."""
        segments = self.segments
        if segments.key_rows is None:
            return torch.full((len(segments.query_lengths), width), -1)
        first_query = segments.key_offsets[1:] - segments.query_offsets.diff()  # as an index into the keys
        keys = first_query[:, None] + torch.arange(-width, 0)
        is_before_sequence = keys < segments.key_offsets[:-1, None]
        return segments.key_rows[keys.clamp(min=0)].masked_fill(is_before_sequence, -1)

    def _permutation_and_inverse(self, rows: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """The indices that put the rows of all ranks into the order `rows` (None: the microbatch's order), and back."""
        if self.gathered_index is not None:
            rows = self.gathered_index if rows is None else self.gathered_index[rows]
        if rows is None:
            return None, None
        return upload(rows, self.device), upload(rows.argsort(), self.device)
