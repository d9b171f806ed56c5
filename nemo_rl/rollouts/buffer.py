"""The rollout buffer, which keeps groups under way and hands each step the groups that it trains on.

Synchronous and asynchronous training share this buffer. Synchronous means a maximum staleness of 0.

Step s updates the weights of version s - 1. A group that starts under version v must therefore be trained on by step
v + max_staleness + 1, and a prompt starts only if the steps up to then have room for it. `StalenessScheduler` does that
bookkeeping, with no thread and no clock. `Buffer` starts the groups, and waits for them.
"""

import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from nemo_rl.data.problems import Problem
from nemo_rl.data.schedule import Schedule
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.config import Compared
from nemo_rl.rollouts.curriculum import Curriculum
from nemo_rl.rollouts.episode import Group, episodes_of
from nemo_rl.rollouts.runner import GroupRequest, Runner, group_seeds
from nemo_rl.rollouts.signal import has_signal
from nemo_rl.rollouts.summary import check_any_scored
from nemo_rl.tracking.metrics import Timer

WAITING_FOR_OLDEST = "waiting_for_oldest"  # the part of a wait in which newer groups could have filled the step


@dataclass(frozen=True)
class PendingGroup:
    """A prompt that has been drawn from the data, and that no step has taken yet."""

    position: int  # in the schedule of rows
    seed: int
    version: int = 0  # the weights' version when the group started; none of its tokens is older
    group: Group | None = None  # once it is scored


@dataclass(frozen=True)
class BufferState:
    """What a checkpoint holds of the buffer."""

    pending: tuple[PendingGroup, ...] = ()
    last_draw: tuple[int, int] = (0, 0)  # the step that prompts were last drawn for, and its number of earlier draws


@dataclass(frozen=True)
class StepGroups:
    """What one step gets from the buffer."""

    sampled: list[Group]  # in the order of the data
    chosen: list[Group]  # the groups to train on: all sampled ones, unless dynamic sampling has drawn more
    overdue: list[Problem]  # the problems whose groups were discarded for being too slow


class StalenessScheduler:
    """Decides which prompts may start and which groups a step must take, so that none is too stale when trained on."""

    def __init__(
        self,
        schedule: Schedule[Any],
        max_staleness: int,
        seed: int,
        done: int,
        saved: BufferState,
        in_order: bool = False,
    ) -> None:
        """Restore the state saved at step `done`. If the staleness limit was lowered, resample groups now too old.

        With `in_order`, steps take groups strictly in the order of the data, so timing never decides what a step has.
        """
        self._in_order = in_order
        self._schedule = schedule
        self._max_staleness = max_staleness
        self._seed = seed
        self._last_draw = saved.last_draw
        self._num_used = schedule.position(done)  # the prompts that have been taken or discarded
        self._started: dict[int, PendingGroup] = {}  # by position, the earliest due first
        self._to_restart: list[PendingGroup] = []  # they start before any new prompt
        for index, pending in enumerate(_by_position(saved.pending) if in_order else saved.pending):
            if pending.group and self._has_room(pending, groups_ahead=index if in_order else len(self._started)):
                self._started[pending.position] = pending
            else:
                self._to_restart.append(replace(pending, group=None))

    @property
    def state(self) -> BufferState:
        return BufferState((*self._started.values(), *self._to_restart), self._last_draw)

    def admit(self, step: int) -> list[PendingGroup]:
        """The prompts to start, now that the engines have the weights that `step` updates."""
        admitted: list[PendingGroup] = []
        for due_step in range(step, min(step + self._max_staleness, len(self._schedule)) + 1):
            first_position = self._num_used + len(self._started) + len(admitted)
            room = max(0, self._schedule.position(due_step) - first_position)
            restarted = self._to_restart[:room]
            del self._to_restart[:room]
            admitted += restarted
            admitted += self._draw(due_step, range(first_position + len(restarted), first_position + room))
        admitted = [replace(pending, version=step - 1) for pending in admitted]
        self._started |= {pending.position: pending for pending in admitted}
        return admitted

    def finish(self, position: int, group: Group) -> None:
        self._started[position] = replace(self._started[position], group=group)

    def ready(self, step: int) -> list[PendingGroup] | None:
        """The oldest finished groups, if there are as many as `step` still needs."""
        needed = self._schedule.position(step) - self._num_used
        started = list(self._started.values())
        if self._in_order:
            started = _by_position(started)[:needed]
        chosen = [pending for pending in started if pending.group][:needed]
        # A step in which every reward fails ends the run. Failures often finish first, so then wait for the oldest.
        if all(episode.score.failures for episode in episodes_of(_groups(chosen))):
            chosen = [pending for pending in started[:needed] if pending.group]
        return chosen if len(chosen) == needed else None

    def would_strand(self, chosen: list[PendingGroup]) -> bool:
        """Whether taking these now would leave an older group without a step to be trained in."""
        if self._in_order:
            return False
        chosen_positions = {pending.position for pending in chosen}
        others = [pending for pending in self._started.values() if pending.position not in chosen_positions]
        return any(
            pending.version < chosen[-1].version and not self._has_room(pending, groups_ahead)
            for groups_ahead, pending in enumerate(others, len(chosen))
        )

    def take(self, chosen: list[PendingGroup]) -> None:
        self._num_used += len(chosen)
        for pending in chosen:
            del self._started[pending.position]

    def discard_overdue(self, step: int) -> list[PendingGroup]:
        """Give up the groups that no step after this one may train on."""
        overdue = [pending for pending in self._started.values() if pending.version + self._max_staleness < step]
        self.take(overdue)
        self._schedule.skip(len(overdue))
        return overdue

    def _has_room(self, pending: PendingGroup, groups_ahead: int) -> bool:
        """Whether a step can train on the group before it is too stale, if `groups_ahead` others go first."""
        last_step = pending.version + self._max_staleness + 1
        return self._num_used + groups_ahead < self._schedule.position(last_step)

    def _draw(self, step: int, positions: range) -> list[PendingGroup]:
        """Make pending groups for `positions`. Their seeds derive from `step`, so the staleness limit changes none."""
        if not positions:
            return []
        last_step, earlier_draws = self._last_draw
        self._last_draw = (step, 0) if step > last_step else (last_step, earlier_draws + 1)
        step, earlier_draws = self._last_draw
        key = (self._seed, step, earlier_draws) if earlier_draws else (self._seed, step)
        return list(map(PendingGroup, positions, group_seeds(key, len(positions))))


@dataclass
class Buffer:
    """Starts the groups that its scheduler admits, and waits for those that a step needs."""

    runner: Runner
    schedule: Schedule[Problem]
    scheduler: StalenessScheduler
    group_size: int
    sampling: Sampling
    max_draws: int | None = None  # for dynamic sampling, which draws again while too few groups' rewards differ
    max_wait: float | None = None  # the most seconds to wait for old groups while newer ones are ready
    needs_scores: bool = True  # whether a step in which every reward fails is an error
    curriculum: Curriculum | None = None  # if there is one, it chooses the prompt at each position
    compared: Compared = "rewards"  # what must differ within a group for dynamic sampling to keep it

    def __post_init__(self) -> None:
        self._positions_under_way: dict[Future[Group], int] = {}

    def take(self, step: int, timer: Timer) -> StepGroups:
        """Wait for the groups of `step`. `timer` gets the time that this takes."""
        drawn = self._draw(step, timer)
        wanted = len(drawn)
        # After the first step, prompts that no reward function applies to are no sign of a broken reward.
        has_inapplicable = any(episode.score.no_function_applies for episode in episodes_of(_groups(drawn)))
        if self.needs_scores and (step == 1 or not has_inapplicable):
            check_any_scored(_groups(drawn))
        for _ in range(1, self.max_draws or 1):
            with_signal = sum(map(self._has_signal, _groups(drawn)))
            if with_signal >= wanted or not self.schedule.draw_again(step):
                break
            drawn += self._draw(step, timer)
        sampled = _groups(drawn)
        # Groups whose rewards are all equal fill any gap, so that a step keeps its size.
        chosen = sorted(sampled, key=self._has_signal, reverse=True)[:wanted] if self.max_draws else sampled

        overdue = [pending.position for pending in self.scheduler.discard_overdue(step)]
        for future, position in list(self._positions_under_way.items()):
            if position in overdue:
                del self._positions_under_way[future]
                future.cancel()
        overdue_problems = [self._problem_at(position) for position in overdue]
        if self.curriculum:
            for position in overdue:
                self.curriculum.record(position, None)
        return StepGroups(sampled, chosen, overdue_problems)

    def state(self) -> BufferState:
        """A snapshot for a checkpoint, with every group that has finished by now."""
        self._collect_finished()
        return self.scheduler.state

    def _collect_finished(self) -> BaseException | None:
        """Give the scheduler the groups that have finished. Returns the error of one that has failed."""
        first_error = None
        for future in [future for future in self._positions_under_way if future.done()]:
            if (error := future.exception()) is None:
                self.scheduler.finish(self._positions_under_way.pop(future), future.result())
            first_error = first_error or error
        return first_error

    def _has_signal(self, group: Group) -> bool:
        return has_signal(group, self.compared)

    def _draw(self, step: int, timer: Timer) -> list[PendingGroup]:
        """Start what may start, and take one step's worth of finished groups."""
        with self.runner.waiting(timer):
            admitted = self.scheduler.admit(step)
            requests = [
                GroupRequest(self._problem_at(pending.position), pending.seed, self.group_size, self.sampling)
                for pending in admitted
            ]
            futures = self.runner.start(requests)
            self._positions_under_way.update(zip(futures, (pending.position for pending in admitted), strict=True))
            ready = self._wait_until_ready(step, timer)
        self.scheduler.take(ready)
        if self.curriculum:
            for pending in ready:
                self.curriculum.record(pending.position, pending.group)
        self.runner.report(_groups(ready))
        return ready

    def _problem_at(self, position: int) -> Problem:
        return (self.curriculum or self.schedule).row(position)

    def _wait_until_ready(self, step: int, timer: Timer) -> list[PendingGroup]:
        """Wait until enough groups have finished for `step`, and return them.

        A step waits for a slow group that is due, as discarding it would train less on long episodes.
        """
        while True:
            if error := self._collect_finished():
                raise error
            seconds_left = None
            ready = self.scheduler.ready(step)
            if ready:
                if self.max_wait is not None:
                    seconds_left = max(0, self.max_wait - timer.seconds.get(WAITING_FOR_OLDEST, 0))
                if seconds_left == 0 or not self.scheduler.would_strand(ready):
                    return ready
            assert self._positions_under_way, "the step lacks groups, and none is under way"
            start = time.perf_counter()
            self.runner.wait_for_any(self._positions_under_way, seconds_left)
            if ready:
                timer.seconds[WAITING_FOR_OLDEST] += time.perf_counter() - start


def _groups(pending_groups: list[PendingGroup]) -> list[Group]:
    """Return the finished groups, in the order of the data."""
    return [pending.group for pending in _by_position(pending_groups) if pending.group]


def _by_position(pending_groups: Iterable[PendingGroup]) -> list[PendingGroup]:
    return sorted(pending_groups, key=lambda pending: pending.position)
