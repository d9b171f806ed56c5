"""Finding the tokens that sequences have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from nemo_rl.batch import Batch

# Sharing makes attention gather its keys, which a lone BOS token or a stock opening does not repay.
MIN_SHARED_TOKENS = 4
_FIRST_CHUNK, _LARGEST_CHUNK = 128, 2048  # tokens compared at a time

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
        """Build the tree. Without `share_prefixes`, the batch's order is kept and `shared` is all zero."""
        lengths = batch.fed_lengths.numpy()
        order = np.flatnonzero(lengths)
        shared = np.zeros(len(order), dtype=np.int64)
        if share_prefixes and len(order):
            tokens, starts = _inputs(batch), batch.offsets.numpy()[order]
            fed = [tokens[start:end] for start, end in zip(starts, starts + lengths[order], strict=True)]
            ranking, shared = _sorted(fed)
            order = order[ranking]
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


def _inputs(batch: Batch) -> Ints:
    """For each token, a number that is equal only where the model is fed the same.

    A token that the sampler routed in two ways is computed twice. Otherwise the layout would choose whose way counts.
    """
    if (experts := batch.per_token.get("experts")) is None:
        return batch.tokens.numpy()
    pairs = zip(batch.tokens.tolist(), experts.flatten(1).numpy(), strict=True)
    return np.fromiter((xxh3_64_intdigest(own.tobytes(), token) for token, own in pairs), np.uint64).view(np.int64)


def _sorted(sequences: list[Ints]) -> tuple[list[int], Ints]:
    """Return the sorted order, and each one's common prefix with the one before. Each is read only while it ties."""
    order, shared = list(range(len(sequences))), np.zeros(len(sequences), dtype=np.int64)
    ties = [(0, len(order), 0)]  # runs of the order that agree up to a depth
    while ties:
        start, end, depth = ties.pop()
        size = min(max(depth, _FIRST_CHUNK), _LARGEST_CHUNK)
        chunks = {index: sequences[index][depth : depth + size].tobytes() for index in order[start:end]}
        order[start:end] = sorted(chunks, key=chunks.__getitem__)
        previous = None
        for chunk, members in groupby(order[start:end], chunks.__getitem__):
            count, length = len(list(members)), len(chunk) // 8
            if previous is not None:
                shared[start] = depth + _common_length(previous, chunk)
            if count > 1 and length == size:
                ties.append((start, start + count, depth + size))
            elif count > 1:
                shared[start + 1 : start + count] = depth + length
            start, previous = start + count, chunk
    return order, shared


def _common_length(left: bytes, right: bytes) -> int:
    length = min(len(left), len(right)) // 8
    differs = np.frombuffer(left, np.int64, length) != np.frombuffer(right, np.int64, length)
    return int(differs.argmax()) if differs.any() else length
