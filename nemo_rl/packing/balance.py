"""Dividing sequences among data shards by FLOPs. Here a rank is one shard, or one context-parallel group."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from nemo_rl.packing.prefixes import Ints, PrefixTree

type Floats = NDArray[np.float64]


@dataclass(frozen=True)
class FlopsModel:
    """FLOPs of a forward pass."""

    per_token: float = 1.0  # the linear layers
    per_pair: float = 0.0  # attention, for one query and one key
    per_target: float = 0.0  # the head

    def of_length(self, lengths: Ints) -> Floats:
        return lengths * (self.per_token + self.per_pair * (lengths + 1) / 2)

    def of_members(self, tree: PrefixTree) -> Floats:
        """The FLOPs of each sequence of the tree, less those of the prefix that it shares with the one before."""
        return self.of_length(tree.lengths) - self.of_length(tree.shared) + self.per_target * tree.targets


def divide(tree: PrefixTree, loads: Floats, flops: FlopsModel) -> list[PrefixTree]:
    """Split the tree into one per rank, keeping the largest load low. `loads` are the FLOPs that each has already.

    Scattering sequences evens the load, but repeats their prefixes. Three divisions are tried, from the
    one that repeats least, and each is judged by the work that it really causes.
    """
    if len(loads) == 1 or not len(tree):
        return [tree] * len(loads)
    costs = flops.of_members(tree)
    best: list[PrefixTree] = []
    lowest = np.inf
    for owners in _divisions(tree, costs, loads):
        trees = [tree.subset(np.flatnonzero(owners == rank)) for rank in range(len(loads))]
        if (busiest := (loads + [flops.of_members(own).sum() for own in trees]).max()) < lowest:
            best, lowest = trees, busiest
    return best


def _divisions(tree: PrefixTree, costs: Floats, loads: Floats) -> Iterator[Ints]:
    """Yield candidate divisions, as the rank of each member: by subtrees, by consecutive runs, and one by one."""
    subtrees = _subtrees(tree, costs, costs.sum() / len(loads))
    yield np.repeat(_largest_first(np.add.reduceat(costs, subtrees[:-1]), loads), np.diff(subtrees))
    if tree.shared.any():
        room = ((costs.sum() + loads.sum()) / len(loads) - loads).clip(min=0).cumsum()
        yield np.searchsorted(room[:-1] * (costs.sum() / room[-1]), costs.cumsum() - costs / 2, side="right")
        yield _largest_first(costs, loads)


def _subtrees(tree: PrefixTree, costs: Floats, limit: float) -> list[int]:
    """The boundaries of the largest subtrees that cost at most `limit` or have one member."""
    boundaries = [len(tree)]
    pending = [(0, len(tree))]
    while pending:
        start, end = pending.pop()
        links = tree.shared[start + 1 : end]
        if not len(links) or (links.min() > 0 and costs[start:end].sum() <= limit):
            boundaries.append(start)
        else:
            forks = start + 1 + np.flatnonzero(links == links.min())
            pending += pairwise([start, *forks.tolist(), end])
    return sorted(boundaries)


def _largest_first(costs: Floats, initial: Floats) -> Ints:
    """Hand each item, largest first, to the rank with the least so far."""
    owners = np.empty(len(costs), dtype=np.int64)
    loads = sorted((load, rank) for rank, load in enumerate(initial.tolist()))
    for item in np.argsort(-costs, kind="stable").tolist():
        load, rank = loads[0]
        owners[item] = rank
        heapq.heapreplace(loads, (load + float(costs[item]), rank))
    return owners
