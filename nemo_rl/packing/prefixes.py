"""Finding the prefixes that a batch's sequences share, so that the planner can have each prefix computed once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from nemo_rl.batch import Batch

# Sharing makes attention gather its keys, which is not worth it for a lone BOS token or a few stock opening tokens.
MIN_SHARED_TOKENS = 4
# Sorting compares this many tokens at first, and more at a time as sequences keep agreeing.
_FIRST_CHUNK = 128
_LARGEST_CHUNK = 2048
_TOKEN_BYTES = 8  # a token is an int64

type Ints = NDArray[np.int64]


@dataclass(frozen=True)
class PrefixTree:
    """The sequences of a batch that have targets, in the depth-first order of their prefix tree.

    A *member* is a position in this order, and each array has one entry per member. A sequence has most in common with
    its neighbours, and the common prefix of any two members is the minimum of `shared` between them.
    """

    sequences: Ints  # the member's index in the batch
    lengths: Ints  # how many of its tokens the model reads
    targets: Ints  # its number of targets
    shared: Ints  # how many leading tokens it has in common with the previous member

    @classmethod
    def of(cls, batch: Batch, share_prefixes: bool) -> Self:
        """Build the tree. Without `share_prefixes`, the batch's order is kept and `shared` is all zero."""
        lengths = batch.fed_lengths.numpy()
        order = np.flatnonzero(lengths)
        shared = np.zeros(len(order), dtype=np.int64)
        if share_prefixes and len(order):
            identities = _token_identities(batch)
            starts = batch.offsets.numpy()[order]
            inputs = [identities[start:end] for start, end in zip(starts, starts + lengths[order], strict=True)]
            ranking, shared = _sort_with_common_prefixes(inputs)
            order = order[ranking]
            shared[shared < MIN_SHARED_TOKENS] = 0
        return cls(order, lengths[order], batch.target_counts.numpy()[order], shared)

    def __len__(self) -> int:
        return len(self.sequences)

    def subset(self, members: Sequence[int] | Ints) -> "PrefixTree":
        """The tree of only these members."""
        kept = np.sort(np.asarray(members, dtype=np.int64))
        shared = np.zeros(len(kept), dtype=np.int64)
        if len(kept) > 1:
            shared[1:] = np.minimum.reduceat(self.shared[: kept[-1] + 1], kept[:-1] + 1)
        return PrefixTree(self.sequences[kept], self.lengths[kept], self.targets[kept], shared)

    @property
    def tokens(self) -> int:
        """The number of tokens to compute if all members are in one microbatch."""
        return int((self.lengths - self.shared).sum())


def _token_identities(batch: Batch) -> Ints:
    """A number for each token, equal for two tokens only if the model gets the same input for both.

    A placeholder's input is a row of its image's features, so sequences part where their images differ. A token's 3-D
    position follows from the tokens and images up to it, so a shared prefix has the same positions too.

    With router replay, the input includes the token's experts. A token that the sampler routed in two ways is thus
    computed twice. Otherwise the layout would decide whose routing counts, and so change the gradient.
    """
    inputs = batch.tokens
    if batch.images:  # negative numbers, which no token has
        inputs = inputs.where(batch.feature_rows < 0, -1 - batch.feature_rows)
    experts = batch.per_token.get("experts")
    if experts is None:
        return inputs.numpy()
    routed_tokens = zip(inputs.numpy().view(np.uint64).tolist(), experts.flatten(1).numpy(), strict=True)
    hashes = (xxh3_64_intdigest(routing.tobytes(), seed=token) for token, routing in routed_tokens)
    return np.fromiter(hashes, np.uint64).view(np.int64)


def _sort_with_common_prefixes(sequences: list[Ints]) -> tuple[list[int], Ints]:
    """Return the sorted order of the sequences, and in that order each one's common prefix with the previous one.

    This is a radix sort on chunks of tokens, so a sequence is read only as far as it agrees with another.
    """
    order = list(range(len(sequences)))
    shared = np.zeros(len(sequences), dtype=np.int64)
    ties = [(0, len(order), 0)]  # (start, end, depth): the sequences order[start:end] agree in `depth` leading tokens
    while ties:
        start, end, depth = ties.pop()
        chunk_size = min(max(depth, _FIRST_CHUNK), _LARGEST_CHUNK)
        chunks = {index: sequences[index][depth : depth + chunk_size].tobytes() for index in order[start:end]}
        order[start:end] = sorted(chunks, key=chunks.__getitem__)
        previous_chunk = None
        for chunk, equal_sequences in groupby(order[start:end], chunks.__getitem__):
            count = len(list(equal_sequences))
            length = len(chunk) // _TOKEN_BYTES
            if previous_chunk is not None:
                shared[start] = depth + _common_length(previous_chunk, chunk)
            if count > 1 and length == chunk_size:
                ties.append((start, start + count, depth + chunk_size))
            elif count > 1:  # these sequences end here, so they are identical
                shared[start + 1 : start + count] = depth + length
            start += count
            previous_chunk = chunk
    return order, shared


def _common_length(left: bytes, right: bytes) -> int:
    """The number of leading tokens that two chunks have in common."""
    length = min(len(left), len(right)) // _TOKEN_BYTES
    differs = np.frombuffer(left, np.int64, length) != np.frombuffer(right, np.int64, length)
    return int(differs.argmax()) if differs.any() else length
