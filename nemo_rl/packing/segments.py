"""A pack as attention needs it: which rows each row attends to.

A packed microbatch is a forest of segments, one per sequence. A segment holds the tokens that its
sequence does not take over from the one before, and hangs from the last token that it does. For a
prompt P with completions A and B:

    rows (queries)   P A | B
    keys             P A | P B

Each segment attends causally to its keys, with the two aligned at their ends.
"""

from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor

from nemo_rl.base.upload import upload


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

    def in_chunks(self, size: int) -> Self:
        """For attention that starts anew at every position that `size` divides. The tensors must be on the host."""
        rows = torch.arange(sum(self.key_lengths)) if self.key_rows is None else self.key_rows
        query_lengths, keys = [], []
        for count, own in zip(self.query_lengths, rows.split(self.key_lengths), strict=True):
            first = len(own) - count
            for start, stop in pairwise([first, *range(first - first % size + size, len(own), size), len(own)]):
                query_lengths.append(stop - start)
                keys.append(own[start - start % size : stop])
        return self.of(query_lengths, keys, gather=self.key_rows is not None)

    def to(self, device: torch.device) -> Self:
        return replace(
            self,
            query_offsets=upload(self.query_offsets, device),
            key_offsets=upload(self.key_offsets, device),
            key_rows=None if self.key_rows is None else upload(self.key_rows, device),
        )


def _offsets(lengths: list[int]) -> Tensor:
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32)
