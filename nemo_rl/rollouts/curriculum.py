"""A curriculum that spends less sampling on prompts that are always or never solved.

A group whose rewards are all equal has no advantages, so sampling it teaches nothing. The curriculum goes through each
set in the usual order, and draws each prompt with a probability that follows from the prompt's pass rate. A prompt
without a result is always drawn. The sets keep their shares. docs/reference/mixtures.md has the formula.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open
from safetensors.numpy import save
from xxhash import xxh3_64_intdigest

from nemo_rl.data.mixture import MixedSet, Mixture
from nemo_rl.data.problems import Problem
from nemo_rl.rollouts.config import Compared
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.signal import compared_values

STATE_FILE = "curriculum.safetensors"  # in each checkpoint


@dataclass
class _SetState:
    """What the curriculum knows of one set."""

    considered: int  # how many of the set's prompts have been drawn or skipped, over all passes
    scores: NDArray[np.float32]  # [rows]: each prompt's average `learning_signal`. NaN until it has a result


@dataclass(frozen=True)
class CurriculumState:
    """What a checkpoint holds of the curriculum. Sets are keyed by `_identity`."""

    sets: dict[str, _SetState]
    under_way: dict[int, int]  # by position, the row that was drawn for a group that no step has taken yet

    def write(self, folder: Path) -> None:
        arrays = {key: state.scores for key, state in self.sets.items()}
        considered = {key: state.considered for key, state in self.sets.items()}
        index = json.dumps({"considered": considered, "under_way": self.under_way})
        (folder / STATE_FILE).write_bytes(save(arrays, metadata={"index": index}))

    @classmethod
    def read(cls, folder: Path | None) -> "CurriculumState":
        """The state in a checkpoint's folder. It is empty if there is none."""
        if folder is None or not (folder / STATE_FILE).exists():
            return cls({}, {})
        with safe_open(folder / STATE_FILE, "numpy") as file:
            index = json.loads(file.metadata()["index"])
            sets = {key: _SetState(count, file.get_tensor(key).copy()) for key, count in index["considered"].items()}
        return cls(sets, {int(position): row for position, row in index["under_way"].items()})

    def without_results(self) -> "CurriculumState":
        """The state for a run whose earlier pass rates no longer hold, as after a change of the reward."""
        sets = {key: _SetState(state.considered, _unknown(len(state.scores))) for key, state in self.sets.items()}
        return replace(self, sets=sets)


class Curriculum:
    """Chooses the prompt at each position of a mixture.

    Args:
        mixture: Says which set each position belongs to, and in which order a set's prompts are considered.
        min_probability: The least probability with which a prompt is drawn.
        seed: Of the decisions to skip.
        position: The number of rows that the run has taken so far.
        saved: The state to go on from. A set that it lacks starts where the mixture has it.
        compared: What the algorithm compares within a group. Of several comparisons, the most useful one counts.
    """

    def __init__(
        self,
        mixture: Mixture[Problem],
        min_probability: float,
        seed: int,
        position: int,
        saved: CurriculumState,
        compared: Compared = "rewards",
    ) -> None:
        self._mixture = mixture
        self._min_probability = min_probability
        self._seed = seed
        self._compared = compared
        self._under_way = dict(saved.under_way)
        self._sets = [
            saved.sets.get(_identity(mixed)) or _SetState(drawn, _unknown(mixed.size))
            for mixed, drawn in zip(mixture.state.sets, mixture.drawn(position), strict=True)
        ]
        self.skipped = 0  # counts the prompts that were skipped. The caller may reset it

    def row(self, position: int) -> Problem:
        """Return the prompt at a position. The first call draws it, and it stays the same until `record`."""
        set_index, _ = self._mixture.draw(position)
        if position not in self._under_way:
            self._under_way[position] = self._draw(set_index)
        return self._mixture.rows[set_index][self._under_way[position]]

    def record(self, position: int, group: Group | None) -> None:
        """Take in the result of the prompt at a position. `group` is None if it was discarded unfinished."""
        set_index, _ = self._mixture.draw(position)
        row = self._under_way.pop(position)
        comparisons = compared_values(group, self._compared) if group else []
        if not comparisons or len(comparisons[0]) < 2:
            return
        scores = self._sets[set_index].scores
        latest = max(map(learning_signal, comparisons))
        # Earlier results keep half the say, or one unlucky group would shelve a prompt that is often solved.
        scores[row] = latest if np.isnan(scores[row]) else (latest + scores[row]) / 2

    def state(self) -> CurriculumState:
        """A snapshot for a checkpoint."""
        sets = {
            _identity(mixed): _SetState(state.considered, state.scores.copy())
            for mixed, state in zip(self._mixture.state.sets, self._sets, strict=True)
        }
        return CurriculumState(sets, dict(self._under_way))

    def _draw(self, set_index: int) -> int:
        """Go on through a set until a prompt is drawn, and return its row."""
        state = self._sets[set_index]
        shuffle_key = self._mixture.state.sets[set_index].shuffle_key
        while True:
            row = self._mixture.row_index(set_index, state.considered)
            uniform = xxh3_64_intdigest(f"{self._seed} {state.considered}{shuffle_key}".encode()) / 2**64
            state.considered += 1
            score = state.scores[row]
            if np.isnan(score) or uniform < max(score, self._min_probability):
                return row
            self.skipped += 1


def learning_signal(rewards: Sequence[float]) -> float:
    """`4 p (1 - p)` for a group's pass rate p. It is 1 if half of the group passes, and 0 if all rewards are equal.

    Rewards of any scale are first mapped to the range from 0 to 1, by the group's lowest and highest.
    """
    lowest, highest = min(rewards), max(rewards)
    if lowest == highest:
        return 0.0
    pass_rate = (fmean(rewards) - lowest) / (highest - lowest)
    return 4 * pass_rate * (1 - pass_rate)


def _identity(mixed: MixedSet) -> str:
    """Results carry over at a resume only to a set of the same name and rows."""
    return f"{mixed.name} {mixed.digest} {mixed.size}"


def _unknown(rows: int) -> NDArray[np.float32]:
    return np.full(rows, np.nan, np.float32)
