"""The three batching modes. Each cuts one data shard's sequences into microbatches."""

from dataclasses import dataclass
from itertools import batched

import numpy as np

from nemo_rl.errors import UserError
from nemo_rl.packing.bins import pack
from nemo_rl.packing.prefixes import PrefixTree

# Attention gathers each sequence's keys and values in full, shared or not. They are a small part of a
# token's activations, so a microbatch may gather this many for each token of its budget.
KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class Packed:
    """One flat row under a token budget, padded at its end to a multiple of `alignment`."""

    budget: int
    alignment: int = 1
    algorithm: str = "min_slack"
    share_prefixes: bool = True

    def shape(self, tree: PrefixTree) -> tuple[int, int]:
        return 1, round_up(max(tree.tokens, 1), self.alignment)

    def cut(self, tree: PrefixTree) -> list[list[int]]:
        """Pack the prefix tree from its leaves up.

        At each fork, the bundles below it are packed into the room that their common prefix leaves. So
        sequences with a common prefix stay together while they fit, and it is repeated only for those that do not.
        """
        capacity = _capacity(tree, self.budget, self.alignment)
        forks: list[tuple[int, list[_Bundle]]] = [(0, [])]  # depth and bundles, from the root down
        depths = [*tree.shared[1:].tolist(), 0]
        for member, length in enumerate(tree.lengths.tolist()):
            bundles, depth = [_Bundle([member], length, length)], depths[member]
            while forks[-1][0] > depth:  # the next member lies outside this fork
                fork_depth, earlier = forks.pop()
                bundles = self._merge(earlier + bundles, fork_depth, capacity)
            if forks[-1][0] < depth:
                forks.append((depth, []))
            forks[-1][1].extend(bundles)
        return [bundle.members for bundle in self._merge(forks[0][1], 0, capacity)]

    def _merge(self, bundles: list["_Bundle"], depth: int, capacity: int) -> list["_Bundle"]:
        room = capacity - depth
        # A bundle takes the larger of its share of the tokens and its share of the keys.
        sizes = [
            min(room, max(bundle.tokens - depth, -(-bundle.keys * room // (KEYS_PER_TOKEN * capacity))))
            for bundle in bundles
        ]
        return [
            _Bundle(
                [member for item in items for member in bundles[item].members],
                depth + sum(bundles[item].tokens - depth for item in items),
                sum(bundles[item].keys for item in items),
            )
            for items in pack(sizes, max(room, 1), self.algorithm)
        ]


@dataclass(frozen=True)
class Dynamic:
    """Rows of similar length, padded to a multiple of `alignment`, under a token budget."""

    budget: int
    alignment: int = 1
    max_width: int | None = None  # padding stops at the last position that the model has

    def shape(self, tree: PrefixTree) -> tuple[int, int]:
        return max(len(tree), 1), self._width(int(tree.lengths.max(initial=1)))

    def cut(self, tree: PrefixTree) -> list[list[int]]:
        _capacity(tree, self.budget, self.alignment)
        order = np.argsort(-tree.lengths, kind="stable").tolist()
        bins, start = [], 0
        while start < len(order):
            rows = self.budget // self._width(int(tree.lengths[order[start]]))
            bins.append(order[start : start + rows])
            start += rows
        return bins

    def _width(self, longest: int) -> int:
        width = round_up(longest, self.alignment)
        return max(longest, min(width, self.max_width or width))


@dataclass(frozen=True)
class Fixed:
    """At most `rows` sequences in the caller's order, padded to the longest and a multiple of `alignment`."""

    rows: int
    alignment: int = 1

    def shape(self, tree: PrefixTree) -> tuple[int, int]:
        return max(len(tree), 1), round_up(int(tree.lengths.max(initial=1)), self.alignment)

    def cut(self, tree: PrefixTree) -> list[list[int]]:
        return [list(members) for members in batched(range(len(tree)), self.rows)]


type Mode = Packed | Dynamic | Fixed


@dataclass(frozen=True)
class _Bundle:
    """Sequences that will share a microbatch, and the tokens and keys that they would take in one of their own."""

    members: list[int]
    tokens: int
    keys: int


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _capacity(tree: PrefixTree, budget: int, alignment: int) -> int:
    """Round the budget down to the alignment. Raise if the longest sequence does not fit."""
    longest = int(tree.lengths.max(initial=1))
    if (needed := round_up(longest, alignment)) > budget:
        aligned = f" ({needed} once aligned to {alignment})" if needed > longest else ""
        raise UserError(
            f"A sequence of {longest} tokens{aligned} does not fit the microbatch budget of {budget}. "
            f"Raise train_mb_tokens and logprob_mb_tokens to at least {needed}."
        )
    return budget // alignment * alignment
