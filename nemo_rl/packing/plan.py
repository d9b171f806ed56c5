"""The plan of one pass: which data shard computes which sequences, in which microbatch.

A plan is a pure function of its arguments, and keeps these invariants:

- Every sequence that has a target is in exactly one microbatch.
- No microbatch exceeds the mode's budget, padding included.
- Every data shard has the same number of microbatches, as `rounded` raises it.
- The shards of a context-parallel group have their common microbatch at the same place in their lists.
- A microbatch has the smallest group that holds its longest sequence, and divides evenly among its shards.
- A shard gets an empty filler only when each sequence of its smallest groups has a microbatch to itself.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from nemo_rl.batch import Batch
from nemo_rl.packing.balance import FlopsModel, divide
from nemo_rl.packing.modes import Mode, Packed
from nemo_rl.packing.prefixes import PrefixTree


@dataclass(frozen=True)
class Microbatch:
    sequences: list[int]  # indices in the planned batch; none in a filler
    shared: list[int]  # leading tokens that each sequence takes over from the one before
    shape: tuple[int, int]  # of the model's input
    packed: bool
    padding: int
    flops: float
    context: int = 1  # the size of the context-parallel group that computes it


@dataclass(frozen=True)
class Plan:
    shards: list[list[Microbatch]]  # by data shard

    @property
    def microbatches(self) -> list[Microbatch]:
        """All microbatches, counting one that a context-parallel group shares only once."""
        return [mb for shard, own in enumerate(self.shards) for mb in own if shard % mb.context == 0]

    @property
    def computed_tokens(self) -> int:
        return sum(prod(microbatch.shape) for microbatch in self.microbatches)

    @property
    def padding(self) -> int:
        return sum(microbatch.padding for microbatch in self.microbatches)

    @property
    def shard_flops(self) -> list[float]:
        return [sum(microbatch.flops / microbatch.context for microbatch in own) for own in self.shards]


def plan(
    batch: Batch,
    modes: Mode | Mapping[int, Mode],
    flops: FlopsModel,
    shards: int = 1,
    rounded: Callable[[int], int] = int,
) -> Plan:
    """Plan for `shards` data shards. Under context parallelism, `modes` has one mode per group size, largest first.

    The longest sequences are placed first, on the largest groups, and the shorter ones even out the load.
    """
    modes = modes if isinstance(modes, Mapping) else {1: modes}
    sizes, first = list(modes), next(iter(modes.values()))
    rest = PrefixTree.of(batch, share_prefixes=isinstance(first, Packed) and first.share_prefixes)
    by_shard: list[list[Microbatch]] = [[] for _ in range(shards)]
    for size, smaller in zip(sizes, [*sizes[1:], None], strict=True):
        mode, tree = modes[size], rest
        if smaller:
            fits = rest.lengths <= _longest(modes[smaller])
            tree, rest = rest.subset(np.flatnonzero(~fits)), rest.subset(np.flatnonzero(fits))
        leaders = by_shard[::size]
        trees = divide(tree, size * np.array(Plan(leaders).shard_flops, dtype=float), flops)
        cuts = [[own.subset(members) for members in mode.cut(own)] for own in trees]
        if not smaller:
            count = max(len(a) + len(b) for a, b in zip(leaders, cuts, strict=True))
            count = rounded(count)
            cuts = [_split(pieces, count - len(own), flops) for own, pieces in zip(leaders, cuts, strict=True)]
            cuts = [p + [tree.subset([])] * (count - len(own) - len(p)) for own, p in zip(leaders, cuts, strict=True)]
        for group, pieces in enumerate(cuts):
            # Sharded ranks wait for each other in every microbatch, so their big ones should coincide.
            microbatches = sorted((_microbatch(p, mode, flops, size) for p in pieces), key=lambda mb: -mb.flops)
            for own in by_shard[group * size : (group + 1) * size]:
                own += microbatches
    return Plan(by_shard)


def _longest(mode: Mode) -> int:
    assert isinstance(mode, Packed), "only packs have groups of several sizes"
    return mode.budget // mode.alignment * mode.alignment


def _split(pieces: list[PrefixTree], count: int, flops: FlopsModel) -> list[PrefixTree]:
    """Halve the largest pieces until there are `count`, or none can be halved."""
    pieces = list(pieces)
    while len(pieces) < count and (divisible := [i for i, piece in enumerate(pieces) if len(piece) > 1]):
        piece = pieces.pop(max(divisible, key=lambda index: pieces[index].tokens))
        # Of the places to cut, take the one whose larger half is least, the repeated prefix included.
        costs = flops.of_members(piece)
        before = costs.cumsum()[:-1]
        after = costs.sum() - before + flops.of_length(piece.shared[1:])
        middle = 1 + int(np.maximum(before, after).argmin())
        pieces += [piece.subset(range(middle)), piece.subset(range(middle, len(piece)))]
    return pieces


def _microbatch(piece: PrefixTree, mode: Mode, flops: FlopsModel, context: int) -> Microbatch:
    rows, width = mode.shape(piece)
    padding = rows * width - piece.tokens
    if packed := isinstance(mode, Packed):
        cost = flops.of_members(piece).sum() + flops.of_length(np.array(padding))
    else:
        cost = rows * flops.of_length(np.array(width)) + flops.per_target * piece.targets.sum()
    return Microbatch(
        piece.sequences.tolist(), piece.shared.tolist(), (rows, width), packed, padding, float(cost), context
    )
