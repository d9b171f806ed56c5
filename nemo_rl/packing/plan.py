"""Planning a pass over a batch: which data shard computes which sequences, in which microbatch.

The driver calls `plan` for every forward or backward pass. It first divides the batch's prefix tree among the data
shards, balancing their FLOPs. A batching mode (`Packed`, `Dynamic` or `Fixed`) then cuts each shard's sequences into
microbatches. A plan is a pure function of its arguments, and keeps these invariants:

- Every sequence that has a target is in exactly one microbatch.
- No microbatch exceeds the mode's budget, padding included.
- Every data shard has the same number of microbatches.
- The shards of a context-parallel group have their common microbatch at the same place in their lists.
- A microbatch has the smallest context-parallel group that holds its longest sequence,
  and divides evenly among the group's shards.
- A shard gets an empty microbatch only when it has none left to split: on its smallest context-parallel groups, each
  sequence already has a microbatch to itself.

A *member* is a sequence's position in a `PrefixTree`. A *group* is a context-parallel group of data shards.
"""

import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise
from math import prod

import numpy as np
from numpy.typing import NDArray

from nemo_rl.batch import Batch
from nemo_rl.errors import UserError
from nemo_rl.packing.bins import pack
from nemo_rl.packing.prefixes import Ints, PrefixTree

type Floats = NDArray[np.float64]

# Attention gathers each sequence's keys and values in full, shared or not. They are a small part of a token's
# activations, so a microbatch may gather this many keys for each token of its budget.
KEYS_PER_TOKEN = 8


@dataclass(frozen=True)
class FlopsModel:
    """The FLOPs of a model's forward pass. The default counts tokens."""

    per_token: float = 1.0  # in the linear layers
    per_pair: float = 0.0  # in attention, for one query and one key
    per_target: float = 0.0  # in the head

    def of_length(self, lengths: Ints) -> Floats:
        """The FLOPs of sequences of these lengths, without the head."""
        return lengths * (self.per_token + self.per_pair * (lengths + 1) / 2)

    def of_members(self, tree: PrefixTree) -> Floats:
        """The FLOPs of each sequence of the tree, without the prefix that it shares with the previous sequence."""
        return self.of_length(tree.lengths) - self.of_length(tree.shared) + self.per_target * tree.targets


@dataclass(frozen=True)
class Microbatch:
    """The sequences of one forward pass on one context-parallel group. `layout.lay_out` builds its tensors."""

    sequences: list[int]  # indices in the planned batch; empty in a filler, which evens out the shards' microbatches
    shared: list[int]  # for each sequence: the leading tokens that it reuses from the previous one
    shape: tuple[int, int]  # of the model's input
    packed: bool
    padding: int  # the number of padding tokens
    flops: float
    context: int = 1  # the size of the context-parallel group that computes it


@dataclass(frozen=True)
class Plan:
    """The microbatches of each data shard, in the order in which they run."""

    shards: list[list[Microbatch]]

    @property
    def microbatches(self) -> list[Microbatch]:
        """All microbatches. One that a context-parallel group shares is listed once."""
        distinct = []
        for shard, microbatches in enumerate(self.shards):
            distinct += [microbatch for microbatch in microbatches if shard % microbatch.context == 0]
        return distinct

    @property
    def computed_tokens(self) -> int:
        """The tokens that the model computes, padding included. A shared prefix counts once in a microbatch."""
        return sum(prod(microbatch.shape) for microbatch in self.microbatches)

    @property
    def padding(self) -> int:
        return sum(microbatch.padding for microbatch in self.microbatches)

    @property
    def shard_flops(self) -> list[float]:
        return [_flops_per_shard(microbatches) for microbatches in self.shards]


@dataclass(frozen=True)
class _Bundle:
    """Sequences that will share a microbatch, with the tokens and attention keys that they need if alone in it."""

    members: list[int]
    tokens: int
    keys: int


@dataclass(frozen=True)
class Packed:
    """Sequence packing: a microbatch is one row of at most `budget` tokens, padded to a multiple of `alignment`."""

    budget: int
    alignment: int = 1
    algorithm: str = "min_slack"
    share_prefixes: bool = True

    def shape(self, tree: PrefixTree) -> tuple[int, int]:
        """The shape of a microbatch of these sequences."""
        return 1, round_up(max(tree.tokens, 1), self.alignment)

    def cut(self, tree: PrefixTree) -> list[list[int]]:
        """Return the members of each microbatch, by packing the prefix tree from its leaves up.

        At each fork, the bundles below it are packed into the room that their common prefix leaves. So sequences with
        a common prefix stay together while they fit, and the prefix is repeated only for sequences that do not fit.
        """
        _check_budget(tree, self.budget, self.alignment)
        capacity = round_down(self.budget, self.alignment)
        forks: list[tuple[int, list[_Bundle]]] = [(0, [])]  # the open forks from the root down: (depth, bundles)
        shared_with_next = [*tree.shared[1:].tolist(), 0]
        for member, length in enumerate(tree.lengths.tolist()):
            bundles = [_Bundle([member], tokens=length, keys=length)]
            depth = shared_with_next[member]
            while forks[-1][0] > depth:  # the next member lies outside this fork, so the fork is complete
                fork_depth, earlier_bundles = forks.pop()
                bundles = self._merge(earlier_bundles + bundles, fork_depth, capacity)
            if forks[-1][0] < depth:
                forks.append((depth, []))
            forks[-1][1].extend(bundles)
        _, root_bundles = forks[0]
        return [bundle.members for bundle in self._merge(root_bundles, 0, capacity)]

    def _merge(self, bundles: list[_Bundle], depth: int, capacity: int) -> list[_Bundle]:
        """Pack bundles that share their first `depth` tokens into fewer bundles."""
        room = capacity - depth
        sizes = []
        for bundle in bundles:
            # A bundle takes the larger of its share of the tokens and its share of the keys.
            size_by_keys = -(-bundle.keys * room // (KEYS_PER_TOKEN * capacity))
            sizes.append(min(room, max(bundle.tokens - depth, size_by_keys)))
        merged = []
        for indices in pack(sizes, max(room, 1), self.algorithm):
            parts = [bundles[index] for index in indices]
            merged.append(
                _Bundle(
                    members=[member for part in parts for member in part.members],
                    tokens=depth + sum(part.tokens - depth for part in parts),
                    keys=sum(part.keys for part in parts),
                )
            )
        return merged


@dataclass(frozen=True)
class Dynamic:
    """Dynamic batching: rows of similar length, padded to a multiple of `alignment`, with at most `budget` tokens."""

    budget: int
    alignment: int = 1
    max_width: int | None = None  # padding stops at the last position that the model has

    def shape(self, tree: PrefixTree) -> tuple[int, int]:
        """The shape of a microbatch of these sequences."""
        return max(len(tree), 1), self._width(_longest(tree))

    def cut(self, tree: PrefixTree) -> list[list[int]]:
        """Return the members of each microbatch."""
        _check_budget(tree, self.budget, self.alignment)
        longest_first = np.argsort(-tree.lengths, kind="stable").tolist()
        microbatches = []
        start = 0
        while start < len(longest_first):
            rows = self.budget // self._width(int(tree.lengths[longest_first[start]]))
            microbatches.append(longest_first[start : start + rows])
            start += rows
        return microbatches

    def _width(self, longest: int) -> int:
        width = round_up(longest, self.alignment)
        return max(longest, min(width, self.max_width or width))


@dataclass(frozen=True)
class Fixed:
    """Fixed batching: up to `rows` sequences in the batch's order, padded to a multiple of `alignment`."""

    rows: int
    alignment: int = 1

    def shape(self, tree: PrefixTree) -> tuple[int, int]:
        """The shape of a microbatch of these sequences."""
        return max(len(tree), 1), round_up(_longest(tree), self.alignment)

    def cut(self, tree: PrefixTree) -> list[list[int]]:
        """Return the members of each microbatch."""
        return [list(members) for members in batched(range(len(tree)), self.rows)]


type Mode = Packed | Dynamic | Fixed


def plan(
    batch: Batch,
    modes: Mode | Mapping[int, Mode],
    flops: FlopsModel,
    shards: int = 1,
    rounded: Callable[[int], int] = int,
) -> Plan:
    """Assign the batch's sequences to data shards and microbatches.

    The longest sequences are placed first, on the largest context-parallel groups. Shorter ones then even out the load.

    Args:
        batch: The sequences. Those without targets are left out.
        modes: The batching mode. Under context parallelism, a mode for each group size, largest first.
        flops: The cost model with which the shards are balanced.
        shards: The number of data shards.
        rounded: Rounds up a shard's number of microbatches to a number that the pipeline schedule can run.

    Raises:
        UserError: If a sequence does not fit the mode's budget.
    """
    modes = modes if isinstance(modes, Mapping) else {1: modes}
    group_sizes = list(modes)
    first_mode = modes[group_sizes[0]]
    unplaced = PrefixTree.of(batch, share_prefixes=isinstance(first_mode, Packed) and first_mode.share_prefixes)
    by_shard: list[list[Microbatch]] = [[] for _ in range(shards)]

    for size, next_size in zip(group_sizes, [*group_sizes[1:], None], strict=True):
        mode = modes[size]
        if next_size is None:
            tree = unplaced
        else:
            tree, unplaced = _split_off_too_long(unplaced, modes[next_size])

        # All shards of a group have the same microbatches so far, so the first shard stands for the group.
        by_group = by_shard[::size]
        loads = size * np.array([_flops_per_shard(microbatches) for microbatches in by_group], dtype=float)
        pieces_by_group = []  # a piece is the tree of one microbatch
        for share in _divide(tree, loads, flops):
            pieces_by_group.append([share.subset(members) for members in mode.cut(share)])

        if next_size is None:  # the smallest groups even out the number of microbatches
            groups = list(zip(by_group, pieces_by_group, strict=True))
            count = rounded(max(len(planned) + len(pieces) for planned, pieces in groups))
            empty = tree.subset([])
            pieces_by_group = [_fill_up(pieces, count - len(planned), flops, empty) for planned, pieces in groups]

        for group, pieces in enumerate(pieces_by_group):
            microbatches = [_to_microbatch(piece, mode, flops, size) for piece in pieces]
            # Sharded ranks wait for each other in every microbatch, so their large microbatches should coincide.
            microbatches.sort(key=lambda microbatch: -microbatch.flops)
            for shard in range(group * size, (group + 1) * size):
                by_shard[shard] += microbatches
    return Plan(by_shard)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def round_down(value: int, multiple: int) -> int:
    return value // multiple * multiple


def _flops_per_shard(microbatches: Sequence[Microbatch]) -> float:
    return sum(microbatch.flops / microbatch.context for microbatch in microbatches)


def _longest(tree: PrefixTree) -> int:
    return int(tree.lengths.max(initial=1))


def _check_budget(tree: PrefixTree, budget: int, alignment: int) -> None:
    longest = _longest(tree)
    needed = round_up(longest, alignment)
    if needed > budget:
        aligned = f" ({needed} once aligned to {alignment})" if needed > longest else ""
        raise UserError(
            f"A sequence of {longest} tokens{aligned} does not fit the microbatch budget of {budget}. "
            f"Raise train_mb_tokens and logprob_mb_tokens to at least {needed}."
        )


def _split_off_too_long(tree: PrefixTree, mode: Mode) -> tuple[PrefixTree, PrefixTree]:
    """Return the sequences that are too long for `mode`, and the others."""
    assert isinstance(mode, Packed), "only packs have groups of several sizes"
    fits = tree.lengths <= round_down(mode.budget, mode.alignment)
    return tree.subset(np.flatnonzero(~fits)), tree.subset(np.flatnonzero(fits))


def _fill_up(pieces: list[PrefixTree], count: int, flops: FlopsModel, empty: PrefixTree) -> list[PrefixTree]:
    """Return `count` pieces, each the tree of one microbatch.

    The largest piece that has several sequences is halved, again and again. When none is left, `empty` is added.
    """
    pieces = list(pieces)
    while len(pieces) < count:
        divisible = [index for index, piece in enumerate(pieces) if len(piece) > 1]
        if not divisible:
            break
        piece = pieces.pop(max(divisible, key=lambda index: pieces[index].tokens))
        # Cut where the costlier half costs least, counting the prefix that the second half must repeat.
        costs = flops.of_members(piece)
        before = costs.cumsum()[:-1]
        after = costs.sum() - before + flops.of_length(piece.shared[1:])
        middle = 1 + int(np.maximum(before, after).argmin())
        pieces += [piece.subset(range(middle)), piece.subset(range(middle, len(piece)))]
    return pieces + [empty] * (count - len(pieces))


def _to_microbatch(piece: PrefixTree, mode: Mode, flops: FlopsModel, context: int) -> Microbatch:
    rows, width = mode.shape(piece)
    padding = rows * width - piece.tokens
    is_packed = isinstance(mode, Packed)
    if is_packed:
        cost = flops.of_members(piece).sum() + flops.of_length(np.array(padding))
    else:
        cost = rows * flops.of_length(np.array(width)) + flops.per_target * piece.targets.sum()
    return Microbatch(
        sequences=piece.sequences.tolist(),
        shared=piece.shared.tolist(),
        shape=(rows, width),
        packed=is_packed,
        padding=padding,
        flops=float(cost),
        context=context,
    )


def _divide(tree: PrefixTree, loads: Floats, flops: FlopsModel) -> list[PrefixTree]:
    """Split the tree into a tree per group, keeping the largest load low. `loads` are the groups' FLOPs so far.

    Scattering sequences evens out the load, but repeats their prefixes. So three assignments are tried, starting with
    the one that repeats least, and each is judged by the FLOPs that it really causes.
    """
    if len(loads) == 1 or not len(tree):
        return [tree] * len(loads)
    best: list[PrefixTree] = []
    best_load = np.inf
    for group_of_member in _candidate_assignments(tree, flops.of_members(tree), loads):
        shares = [tree.subset(np.flatnonzero(group_of_member == group)) for group in range(len(loads))]
        largest_load = (loads + [flops.of_members(share).sum() for share in shares]).max()
        if largest_load < best_load:
            best = shares
            best_load = largest_load
    return best


def _candidate_assignments(tree: PrefixTree, costs: Floats, loads: Floats) -> Iterator[Ints]:
    """Yield ways to assign the members to groups, each as the group of every member."""
    # Assign whole subtrees.
    boundaries = _subtree_boundaries(tree, costs, limit=costs.sum() / len(loads))
    subtree_costs = np.add.reduceat(costs, boundaries[:-1])
    yield np.repeat(_assign_largest_first(subtree_costs, loads), np.diff(boundaries))
    if not tree.shared.any():  # then every subtree was one member, and nothing is repeated
        return

    # Assign each group consecutive members, in proportion to how far its load is below the mean.
    mean_load = (costs.sum() + loads.sum()) / len(loads)
    cumulative_room = (mean_load - loads).clip(min=0).cumsum()
    run_ends = cumulative_room[:-1] * (costs.sum() / cumulative_room[-1])
    yield np.searchsorted(run_ends, costs.cumsum() - costs / 2, side="right")

    # Assign members one by one.
    yield _assign_largest_first(costs, loads)


def _subtree_boundaries(tree: PrefixTree, costs: Floats, limit: float) -> list[int]:
    """Cut the tree into the largest subtrees that cost at most `limit` or have one member. Returns their offsets."""
    boundaries = [len(tree)]
    pending = [(0, len(tree))]
    while pending:
        start, end = pending.pop()
        shared = tree.shared[start + 1 : end]
        if not len(shared) or (shared.min() > 0 and costs[start:end].sum() <= limit):
            boundaries.append(start)
        else:
            forks = start + 1 + np.flatnonzero(shared == shared.min())
            pending += pairwise([start, *forks.tolist(), end])
    return sorted(boundaries)


def _assign_largest_first(costs: Floats, loads: Floats) -> Ints:
    """Give each cost, largest first, to the group with the least load so far. Returns the group of each cost."""
    groups = np.empty(len(costs), dtype=np.int64)
    heap = sorted((load, group) for group, load in enumerate(loads.tolist()))
    for index in np.argsort(-costs, kind="stable").tolist():
        load, group = heap[0]
        groups[index] = group
        heapq.heapreplace(heap, (load + float(costs[index]), group))
    return groups
