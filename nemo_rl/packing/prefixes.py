"""Finding the tokens that sequences have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.batch import Batch

# Sharing makes attention gather its keys, which a lone BOS token or a stock opening does not repay.
MIN_SHARED_TOKENS = 4

type Ints = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """The sequences that have targets, in the depth-first order of their prefix tree.

    In this order a sequence has most in common with its neighbours, and what any two have in common is
    the minimum of `shared` between them. A *member* is a position in this order.
    """

    sequences: Ints  # index in the batch
    lengths: Ints  # tokens fed
    targets: Ints
    shared: Ints  # leading tokens equal to those of the member before

    @classmethod
    def of(cls, batch: Batch, share_prefixes: bool) -> Self:
        """Without sharing, the batch's order is kept and nothing is in common."""
        lengths = batch.fed_lengths.numpy()
        order = np.flatnonzero(lengths)
        shared = np.zeros(len(order), dtype=np.int64)
        if share_prefixes and len(order):
            tokens, starts = batch.tokens.numpy(), batch.offsets.numpy()
            fed = {index: tokens[starts[index] : starts[index] + lengths[index]] for index in order}
            order = np.array(sorted(order, key=lambda index: fed[index].tobytes()))
            shared[1:] = [_common_length(fed[left], fed[right]) for left, right in pairwise(order)]
            shared[shared < MIN_SHARED_TOKENS] = 0
        return cls(order, lengths[order], batch.target_counts.numpy()[order], shared)

    def __len__(self) -> int:
        return len(self.sequences)

    def subset(self, members: Sequence[int] | Ints) -> "PrefixTree":
        rows = np.sort(np.asarray(members, dtype=np.int64))
        shared = np.zeros(len(rows), dtype=np.int64)
        if len(rows) > 1:
            shared[1:] = np.minimum.reduceat(self.shared[: rows[-1] + 1], rows[:-1] + 1)
        return PrefixTree(self.sequences[rows], self.lengths[rows], self.targets[rows], shared)

    @property
    def tokens(self) -> int:
        """Tokens to compute when all of these share one microbatch."""
        return int((self.lengths - self.shared).sum())


def _common_length(left: Ints, right: Ints) -> int:
    length = min(len(left), len(right))
    differs = left[:length] != right[:length]
    first = int(differs.argmax())
    return first if differs[first] else length
