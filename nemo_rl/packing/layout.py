"""The tensors of one microbatch.

A packed microbatch is a forest of segments, one per sequence. A segment holds the tokens that its
sequence does not take over from the one before, and hangs from the last token that it does. For a
prompt P with completions A and B:

    rows (queries)   P A | B
    keys             P A | P B

Each segment attends causally to its keys, with the two aligned at their ends.
"""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import torch
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch
from nemo_rl.packing.plan import Microbatch


@dataclass(frozen=True)
class Segments:
    """Attention boundaries. Lengths stay on the host, so that reading them never waits for a GPU."""

    query_lengths: list[int]
    key_lengths: list[int]
    query_offsets: Tensor  # [segments + 1], int32
    key_offsets: Tensor  # [segments + 1], int32
    key_rows: Tensor | None  # [keys]: the row of each key; None if nothing is shared

    @classmethod
    def of(cls, query_lengths: list[int], keys: list[Tensor], gather: bool) -> Self:
        """`keys` has the key rows of each segment. Without `gather`, they must be the segment's own rows."""
        key_lengths = [len(rows) for rows in keys]
        key_rows = torch.cat(keys) if gather else None
        return cls(query_lengths, key_lengths, _offsets(query_lengths), _offsets(key_lengths), key_rows)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            query_offsets=upload(self.query_offsets, device),
            key_offsets=upload(self.key_offsets, device),
            key_rows=None if self.key_rows is None else upload(self.key_rows, device),
        )


@dataclass(frozen=True)
class Layout:
    tokens: Tensor  # [rows, width]
    positions: Tensor  # [rows, width]
    segments: Segments | None  # None in a padded microbatch, whose rows are the sequences
    # For each target, in the batch's order: where in the flattened input it is predicted, and its token.
    # One row may predict several targets, so labels are not the input shifted by one.
    sources: Tensor  # [targets]
    labels: Tensor  # [targets]
    members: tuple[Tensor, Tensor]  # for each token of each sequence, shared or not: the sequence, and the row
    targets: Tensor | None = None  # under context parallelism, which of the microbatch's targets these are


def lay_out(batch: Batch, microbatch: Microbatch, pad_id: int = 0, flat: bool = False) -> Layout:
    """Build the tensors of a microbatch from its sequences, in order. `flat` joins padded rows, each as a segment."""
    rows, width = microbatch.shape
    tokens = torch.full((rows * width,), pad_id, dtype=torch.long)
    positions = torch.zeros(rows * width, dtype=torch.long)
    path = torch.zeros(0, dtype=torch.long)  # the row of each token of the current sequence
    paths, query_lengths, sources, members = [], [], [path], [path]
    row = 0
    starts, lengths = batch.offsets.tolist(), batch.fed_lengths.tolist()
    for start, length, shared in zip(starts[:-1], lengths, microbatch.shared, strict=True):
        own = length - shared
        tokens[row : row + own] = batch.tokens[start + shared : start + length]
        positions[row : row + own] = torch.arange(shared, length)
        path = torch.cat([path[:shared], torch.arange(row, row + own)])
        sources.append(path[batch.mask[start + 1 : start + length + 1]])
        members.append(path)
        if own:
            paths.append(path)
            query_lengths.append(own)
        row += own if microbatch.packed else width

    segments = None
    if microbatch.packed:
        if row < width:  # padding is a segment of its own, so that the offsets cover every row
            paths.append(torch.arange(row, width))
            query_lengths.append(width - row)
        segments = Segments.of(query_lengths, paths, gather=query_lengths != [len(path) for path in paths])
    elif flat:
        segments = Segments.of([width] * rows, list(torch.arange(rows * width).split(width)), gather=False)
    shape = (1, rows * width) if segments else (rows, width)
    return Layout(
        tokens.view(shape),
        positions.view(shape),
        segments,
        torch.cat(sources),
        batch.tokens[batch.mask],
        (torch.arange(len(batch)).repeat_interleave(batch.fed_lengths), torch.cat(members)),
    )


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
