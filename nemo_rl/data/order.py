"""Which rows each step takes. The order takes no memory per row."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from hashlib import blake2b
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from nemo_rl.errors import UserError

_ROUNDS = 8


def shuffled(position: int, count: int, key: str) -> int:
    """The entry at `position` of a permutation of range(count): a Feistel network, walked until it lands inside.

    Resumed runs rely on this order, so it must never change, and so uses no library's generator.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    mask = (1 << bits) - 1
    while True:
        left, right = position >> bits, position & mask
        for turn in range(_ROUNDS):
            noise = int.from_bytes(blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest())
            left, right = right, (left + noise) & mask
        if (position := left << bits | right) < count:
            return position


class Subset[T](Sequence[T]):
    """A view of some positions of `rows`, which are first shuffled if there is a `key` to seed that."""

    def __init__(self, rows: Sequence[T], positions: range | NDArray[np.intp], key: str | None = None) -> None:
        self._rows, self._positions, self._key = rows, positions, key

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self._rows, self._positions[index], self._key)
        position = int(self._positions[index])
        return self._rows[position if self._key is None else shuffled(position, len(self._rows), self._key)]


@dataclass
class Schedule[T]:
    """The rows of each step. Epochs follow without a gap, so no row is left out and only the last step can be short.

    With neither limit there is one epoch.
    """

    rows: Sequence[T]
    per_step: int
    max_steps: int | None
    max_epochs: int | None
    seed: int | None  # None keeps the rows' order
    # Rows that were missing from the last step of a run, which was then extended, less those of `skip`.
    shortfall: int = 0

    def __post_init__(self) -> None:
        if self._total // self.per_step > sys.maxsize // 2:
            raise UserError("The run would have too many steps to count. Lower max_num_steps or max_num_epochs.")

    def __len__(self) -> int:
        return -(-(self._total + self.shortfall) // self.per_step)

    def rows_of(self, step: int) -> list[T]:
        """Return the rows of `step`, which is counted from 1."""
        return list(map(self.row, range(self.position(step - 1), self.position(step))))

    def row(self, position: int) -> T:
        epoch, index = divmod(position, len(self.rows))
        return self.rows[index if self.seed is None else shuffled(index, len(self.rows), f"{self.seed} {epoch}")]

    def draw_again(self, step: int) -> bool:
        """Give `step` another step's worth of rows, unless the epochs have ended."""
        has_more = replace(self, shortfall=self.shortfall - self.per_step).position(step) > self.position(step)
        self.skip(self.per_step * has_more)
        return has_more

    def skip(self, count: int) -> None:
        """The current step uses up so many more rows. The run may then have fewer steps."""
        self.shortfall -= count

    def position(self, step: int) -> int:
        """How many rows have been taken after `step`."""
        return min(step * self.per_step - self.shortfall, self._total)

    def resumed(self, step: int, position: int) -> Self:
        return replace(self, shortfall=step * self.per_step - position)

    @property
    def _total(self) -> int:
        by_steps = [self.max_steps * self.per_step - self.shortfall] if self.max_steps else []
        by_epochs = [self.max_epochs * len(self.rows)] if self.max_epochs else []
        return min(by_steps + by_epochs, default=len(self.rows))
