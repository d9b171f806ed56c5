"""Which rows each training step takes, and how many steps a run has."""

import sys
from dataclasses import dataclass, replace
from typing import Self

from nemo_rl.data.mixture import Mixture
from nemo_rl.errors import UserError


@dataclass
class Schedule[T]:
    """The rows of each step of a run. Its length is the number of steps, and steps are counted from 1.

    Epochs follow each other without a gap, so no row is left out, and only the last step can be short. A *position*
    counts rows from the start of the run, through all epochs. Without `max_steps` or `max_epochs`, there is one epoch.
    """

    mixture: Mixture[T]
    per_step: int
    max_steps: int | None
    max_epochs: int | None
    # How far the position lags behind `step * per_step`. It rises if a run whose last step was short is extended,
    # and falls when a step uses extra rows.
    shortfall: int = 0

    @property
    def epochs(self) -> int | None:
        """The limit on epochs, if there is one."""
        return self.max_epochs or (None if self.max_steps else 1)

    def __post_init__(self) -> None:
        self._first_epoch_start = self.mixture.first_epoch_start(self.epochs)
        if self._final_position // self.per_step > sys.maxsize // 2:
            raise UserError("The run would have too many steps to count. Lower max_num_steps or max_num_epochs.")

    def __len__(self) -> int:
        return max(0, (self._final_position + self.shortfall + self.per_step - 1) // self.per_step)  # rounded up

    def rows_of(self, step: int) -> list[T]:
        """Return the rows of a step."""
        return [self.row(position) for position in range(self.position(step - 1), self.position(step))]

    def row(self, position: int) -> T:
        """Return the row at a position."""
        return self.mixture.row(position)

    def epochs_at(self, position: int) -> float:
        """Return how many epochs lie before a position."""
        return (position - self._first_epoch_start) / self.mixture.epoch_rows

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
        if self.epochs:
            limits.append(self._first_epoch_start + self.epochs * self.mixture.epoch_rows)
        return min(limits)
