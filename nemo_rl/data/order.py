"""Which rows each training step takes. A shuffle is computed one position at a time, and takes no memory per row."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.errors import UserError

_FEISTEL_ROUNDS = 8


def permuted_index(position: int, count: int, key: str) -> int:
    """Return the entry at `position` of the pseudo-random permutation of range(count) that `key` seeds.

    A Feistel network permutes all numbers of an even bit length. It is applied again until the result is below
    `count` (cycle walking). Resumed runs rely on this order, so it must never change, and uses no library's generator.
    """
    half_bits = ((count - 1).bit_length() + 1) // 2
    half_mask = (1 << half_bits) - 1
    while True:
        left = position >> half_bits
        right = position & half_mask
        for round_index in range(_FEISTEL_ROUNDS):
            noise = int.from_bytes(blake2b(f"{key} {round_index} {right}".encode(), digest_size=8).digest())
            left, right = right, (left + noise) & half_mask
        position = left << half_bits | right
        if position < count:
            return position


class Subset[T](Sequence[T]):
    """A view of some positions of `rows`. With a `key`, the rows are first shuffled with that seed."""

    def __init__(self, rows: Sequence[T], positions: range | NDArray[np.intp], key: str | None = None) -> None:
        self._rows = rows
        self._positions = positions
        self._key = key

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self._rows, self._positions[index], self._key)
        position = int(self._positions[index])
        if self._key is not None:
            position = permuted_index(position, len(self._rows), self._key)
        return self._rows[position]


@dataclass
class Schedule[T]:
    """The rows of each step of a run. Its length is the number of steps, and steps are counted from 1.

    Epochs follow each other without a gap, so no row is left out, and only the last step can be short. A *position*
    counts rows from the start of the run, through all epochs. Without `max_steps` or `max_epochs`, there is one epoch.
    """

    rows: Sequence[T]
    per_step: int
    max_steps: int | None
    max_epochs: int | None
    seed: int | None  # None keeps the rows' order
    # How far the position lags behind `step * per_step`. It rises if a run whose last step was short is extended,
    # and falls when a step uses extra rows.
    shortfall: int = 0

    def __post_init__(self) -> None:
        if self._final_position // self.per_step > sys.maxsize // 2:
            raise UserError("The run would have too many steps to count. Lower max_num_steps or max_num_epochs.")

    def __len__(self) -> int:
        return (self._final_position + self.shortfall + self.per_step - 1) // self.per_step  # rounded up

    def rows_of(self, step: int) -> list[T]:
        """Return the rows of a step."""
        return [self.row(position) for position in range(self.position(step - 1), self.position(step))]

    def row(self, position: int) -> T:
        """Return the row at a position. Each epoch has another order."""
        epoch, index = divmod(position, len(self.rows))
        if self.seed is not None:
            index = permuted_index(index, len(self.rows), key=f"{self.seed} {epoch}")
        return self.rows[index]

    def position(self, step: int) -> int:
        """Return how many rows have been taken by the end of `step`."""
        return min(step * self.per_step - self.shortfall, self._final_position)

    def draw_again(self, step: int) -> bool:
        """Give `step` another `per_step` rows. Returns False, and changes nothing, if the epochs have ended."""
        with_more_rows = replace(self, shortfall=self.shortfall - self.per_step)
        if with_more_rows.position(step) <= self.position(step):
            return False
        self.skip(self.per_step)
        return True

    def skip(self, count: int) -> None:
        """Let the current step use up `count` more rows. The run may then have fewer steps."""
        self.shortfall -= count

    def resumed(self, step: int, position: int) -> Self:
        """Return the schedule that continues a run which had taken `position` rows by the end of `step`."""
        return replace(self, shortfall=step * self.per_step - position)

    @property
    def _final_position(self) -> int:
        limits = []
        if self.max_steps:
            limits.append(self.max_steps * self.per_step - self.shortfall)
        if self.max_epochs:
            limits.append(self.max_epochs * len(self.rows))
        return min(limits, default=len(self.rows))
