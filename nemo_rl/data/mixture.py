"""The order of a run's training rows: which set each comes from, and which row of that set it is.

A *position* counts rows from the start of the run. The row at a position depends only on the config, so a checkpoint
needs little more than its position. A run with a single training set is a mixture of one.
"""

import heapq
import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from functools import lru_cache
from math import lcm
from pathlib import Path
from typing import Self

import numpy as np

from nemo_rl.data.order import Concatenation, Subset, permuted_index

STATE_FILE = "mixture.json"  # in each checkpoint
_BLOCK = 4096  # positions, which are assigned to sets together


class Interleaving:
    """Assigns each position to a set. After any number of positions, each set's count is within 1 of its share.

    Draw k of a set with the share s may not come before position k / s, and is due by position (k + 1) / s. Each
    position goes to the draw that is due first, among those that may come. As the shares add up to 1, no draw is ever
    late. This is Balinski and Young's quota method. All arithmetic is on integers, so every machine gets one order.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        fractions = [Fraction(str(weight)) for weight in weights]  # as typed: 0.1 is a tenth
        denominator = lcm(*(fraction.denominator for fraction in fractions))
        self._weights = [int(fraction * denominator) for fraction in fractions]
        self._total = sum(self._weights)
        self._counts_before_block = [[0] * len(weights)]
        self._block = lru_cache(maxsize=4)(self._assign_block)

    def draw(self, position: int) -> tuple[int, int]:
        """Return the index of the set at a position, and how many earlier positions that set has."""
        if len(self._weights) == 1:
            return 0, position
        block, offset = divmod(position, _BLOCK)
        self._reach(block)
        return self._block(block)[offset]

    def counts(self, position: int) -> list[int]:
        """Return how many of the positions before this one each set has."""
        if len(self._weights) == 1:
            return [position]
        block, offset = divmod(position, _BLOCK)
        self._reach(block)
        within_block = Counter(index for index, _ in self._block(block)[:offset])
        return [count + within_block[index] for index, count in enumerate(self._counts_before_block[block])]

    def _reach(self, block: int) -> None:
        while len(self._counts_before_block) <= block:
            self._assign_block(len(self._counts_before_block) - 1)

    def _assign_block(self, block: int) -> list[tuple[int, int]]:
        weights, total = self._weights, self._total
        counts = list(self._counts_before_block[block])
        # Each set is in one of two heaps: by the position from which its next draw may come, or by which it is due.
        waiting = [(counts[index] * total // weight, index) for index, weight in enumerate(weights) if weight]
        heapq.heapify(waiting)
        ready: list[tuple[int, int]] = []
        draws = []
        for position in range(block * _BLOCK, (block + 1) * _BLOCK):
            while waiting and waiting[0][0] <= position:
                _, index = heapq.heappop(waiting)
                due = -(-(counts[index] + 1) * total // weights[index])  # rounded up
                heapq.heappush(ready, (due, index))
            _, index = heapq.heappop(ready)
            draws.append((index, counts[index]))
            counts[index] += 1
            heapq.heappush(waiting, (counts[index] * total // weights[index], index))
        if len(self._counts_before_block) == block + 1:
            self._counts_before_block.append(counts)
        return draws


@dataclass(frozen=True)
class MixedSet:
    """A set's part in a mixture."""

    name: str | None
    size: int  # its number of rows
    digest: str = ""  # of its rows
    weight: float | None = None  # as in the config
    shuffle_key: str = ""  # tells its shuffles from those of other sets
    drawn_before: int = 0  # how many rows it had given when the mixture took effect
    # As `prepare.Split` gives them. They are only stored, for a resume with other data to check its hold-out.
    held_out_digest: str = ""
    sample: Sequence[int] = ()


@dataclass(frozen=True)
class MixtureState:
    """What a checkpoint holds of a mixture."""

    sets: tuple[MixedSet, ...]
    start: int = 0  # the position at which it took effect: 0, or where the data last changed at a resume

    def write(self, folder: Path) -> None:
        (folder / STATE_FILE).write_text(json.dumps(asdict(self)))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """The state in a checkpoint's folder. None if it has none, as up to release 946bc7c."""
        if not (folder / STATE_FILE).exists():
            return None
        stored = json.loads((folder / STATE_FILE).read_bytes())
        return cls(tuple(MixedSet(**values) for values in stored["sets"]), stored["start"])

    @property
    def weights(self) -> list[float]:
        """The weight of each set. If no set states one, it is the set's size."""
        if all(mixed.weight is None for mixed in self.sets):
            return [mixed.size for mixed in self.sets]
        return [1 if mixed.weight is None else mixed.weight for mixed in self.sets]


class Mixture[T]:
    """The endless stream of a run's training rows. Each set repeats by itself, in a new order on each pass.

    Args:
        state: The sets, and where they start.
        rows: The rows of each set.
        seed: Of the shuffles. None keeps the rows' order.
    """

    def __init__(self, state: MixtureState, rows: Sequence[Sequence[T]], seed: int | None) -> None:
        self.state = state
        self.rows = rows
        self.seed = seed
        self._interleaving = Interleaving(state.weights)
        self.is_changed = False  # whether `continuing` has found other sets or weights than a checkpoint's
        self._trained_sets = [mixed for mixed in state.sets if mixed.weight != 0]
        self.epoch_rows = sum(mixed.size for mixed in self._trained_sets)

    @classmethod
    def of(cls, sets: Sequence[tuple[MixedSet, Sequence[T]]], seed: int | None) -> Self:
        """Start a mixture of these sets, each with its rows. Their order in the list does not matter."""
        by_name = sorted(sets, key=lambda pair: pair[0].name or "")
        mixed_sets = [mixed for mixed, _ in by_name]
        if len(sets) > 1:  # or sets of one size, such as translations of each other, would be shuffled alike
            mixed_sets = [replace(mixed, shuffle_key=f" {mixed.name}") for mixed in mixed_sets]
        return cls(MixtureState(tuple(mixed_sets)), [rows for _, rows in by_name], seed)

    @classmethod
    def of_rows(cls, rows: Sequence[T], seed: int | None = None) -> Self:
        """Start a mixture of one set without a name."""
        return cls.of([(MixedSet(None, len(rows)), rows)], seed)

    def continuing(self, stored: MixtureState, position: int) -> "Mixture[T]":
        """Return the mixture of these sets that goes on from a checkpoint's `stored` state, at its `position`.

        With the same sets and weights, it goes on exactly. Otherwise the new shares hold from `position` on. Each set
        whose rows are unchanged then continues its pass, and any other set starts its first.
        """
        if list(map(_as_configured, stored.sets)) == list(map(_as_configured, self.state.sets)):
            sets = map(_continued, self.state.sets, stored.sets)
            return Mixture(MixtureState(tuple(sets), stored.start), self.rows, self.seed)
        drawn = Mixture[T](stored, [], self.seed).drawn(position)
        earlier = {
            mixed.name: replace(mixed, drawn_before=count) for mixed, count in zip(stored.sets, drawn, strict=True)
        }
        names = {mixed.name for mixed in self.state.sets}
        renamed = {(mixed.digest, mixed.size): mixed for name, mixed in earlier.items() if name not in names}
        continued_sets = []
        for mixed in self.state.sets:
            same = earlier.get(mixed.name) or renamed.pop((mixed.digest, mixed.size), None)
            has_same_rows = same and (same.digest, same.size) == (mixed.digest, mixed.size)
            continued_sets.append(_continued(mixed, same) if same and has_same_rows else mixed)
        mixture = Mixture(MixtureState(tuple(continued_sets), start=position), self.rows, self.seed)
        mixture.is_changed = True
        return mixture

    def first_epoch_start(self, epochs: int | None) -> int:
        """The position from which a run of `epochs` counts them. It is 0, unless the data has changed at a resume.

        Only what the present sets have given counts, so new data gets its epochs. If there is new data, a set that has
        been repeated more often than `epochs` does not use up the new set's part.
        """
        sets = self._trained_sets
        if epochs and any(mixed.drawn_before == 0 for mixed in sets):
            return self.state.start - sum(min(mixed.drawn_before, epochs * mixed.size) for mixed in sets)
        return self.state.start - sum(mixed.drawn_before for mixed in sets)

    def row(self, position: int) -> T:
        """Return the row at a position."""
        set_index, earlier_draws = self.draw(position)
        return self.rows[set_index][self.row_index(set_index, earlier_draws)]

    def draw(self, position: int) -> tuple[int, int]:
        """Return the index of the set at a position, and how many rows that set has given before."""
        if position < self.state.start:
            raise IndexError(f"the data has changed since position {position}")
        set_index, count = self._interleaving.draw(position - self.state.start)
        return set_index, self.state.sets[set_index].drawn_before + count

    def drawn(self, position: int) -> list[int]:
        """Return how many rows each set has given before a position."""
        counts = self._interleaving.counts(position - self.state.start)
        return [mixed.drawn_before + count for mixed, count in zip(self.state.sets, counts, strict=True)]

    def rows_between(self, start: int, end: int) -> Sequence[T]:
        """Return the rows at these positions, set by set. A set that gives at least all of its rows is listed once."""
        parts: list[Sequence[T]] = []
        for set_index, draws in enumerate(map(range, self.drawn(start), self.drawn(end))):
            rows = self.rows[set_index]
            if len(draws) < len(rows):
                rows = Subset(rows, np.fromiter((self.row_index(set_index, draw) for draw in draws), np.intp))
            parts.append(rows)
        return Concatenation(parts)

    def row_index(self, set_index: int, earlier_draws: int) -> int:
        """Return which of its rows a set gives after it has given `earlier_draws`."""
        mixed = self.state.sets[set_index]
        passes, index = divmod(earlier_draws, mixed.size)
        if self.seed is None:
            return index
        return permuted_index(index, mixed.size, key=f"{self.seed} {passes}{mixed.shuffle_key}")


def _continued(mixed: MixedSet, earlier: MixedSet) -> MixedSet:
    return replace(mixed, shuffle_key=earlier.shuffle_key, drawn_before=earlier.drawn_before)


def _as_configured(mixed: MixedSet) -> MixedSet:
    """What a set is and how much it counts, without what it has taken over from earlier mixtures."""
    return MixedSet(mixed.name, mixed.size, mixed.digest, mixed.weight)
