"""Keeping groups under way, and handing each step its own. Synchronous GRPO is the age limit 0."""

import time
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass

from nemo_rl.data.order import Schedule
from nemo_rl.data.problems import Problem
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.runner import Runner
from nemo_rl.rollouts.scheduler import BufferState, PendingGroup, StalenessScheduler
from nemo_rl.rollouts.summary import check_any_scored, episodes_of
from nemo_rl.tracking.timer import Timer

WAITING_FOR_OLDEST = "waiting_for_oldest"  # the part of a wait in which newer groups could have filled the step


@dataclass(frozen=True)
class StepGroups:
    sampled: list[Group]  # in the order of the data
    chosen: list[Group]  # those of them to train on
    overdue: list[Problem]  # whose groups were given up


@dataclass
class Buffer:
    runner: Runner
    schedule: Schedule[Problem]
    ledger: StalenessScheduler
    group_size: int
    sampling: Sampling
    max_draws: int | None = None  # for dynamic sampling, which draws again while groups lack a signal
    max_wait: float | None = None  # seconds, for old groups while newer ones are ready

    def __post_init__(self) -> None:
        self._under_way: dict[Future[Group], int] = {}  # and its position

    def take(self, step: int, timer: Timer) -> StepGroups:
        tickets = self._draw(step, timer)
        # After the first step, prompts that no function applies to are no sign of a broken reward.
        if step == 1 or not any(episode.score.no_function_applies for episode in episodes_of(_groups(tickets))):
            check_any_scored(_groups(tickets))
        wanted = len(tickets)
        for _ in range(1, self.max_draws or 1):
            if sum(group.has_signal for group in _groups(tickets)) >= wanted or not self.schedule.draw_again(step):
                break
            tickets += self._draw(step, timer)
        sampled = _groups(tickets)
        # Groups without a signal fill what is missing, so that a step keeps its size.
        chosen = sorted(sampled, key=lambda group: not group.has_signal)[:wanted] if self.max_draws else sampled
        overdue = [ticket.position for ticket in self.ledger.discard_overdue(step)]
        for future in [future for future, position in self._under_way.items() if position in overdue]:
            del self._under_way[future]
            future.cancel()
        return StepGroups(sampled, chosen, list(map(self.schedule.row, overdue)))

    def outstanding(self) -> BufferState:
        self._settle()
        return self.ledger.outstanding

    def _settle(self) -> BaseException | None:
        """Enter the groups that have finished into the ledger. Returns the error of one that has failed."""
        ended = {future: future.exception() for future in self._under_way if future.done()}
        for future in (future for future, error in ended.items() if error is None):
            self.ledger.finish(self._under_way.pop(future), future.result())
        return next(filter(None, ended.values()), None)

    def _draw(self, step: int, timer: Timer) -> list[PendingGroup]:
        with self.runner.waiting(timer):
            admitted = self.ledger.admit(step)
            problems = {ticket.seed: self.schedule.row(ticket.position) for ticket in admitted}
            futures = self.runner.start(problems, self.group_size, self.sampling)
            self._under_way |= zip(futures, (ticket.position for ticket in admitted), strict=True)
            tickets = self._await_ready(step, timer)
        self.ledger.take(tickets)
        self.runner.report(_groups(tickets))
        return tickets

    def _await_ready(self, step: int, timer: Timer) -> list[PendingGroup]:
        while True:
            if error := self._settle():
                raise error
            patience = None
            if tickets := self.ledger.ready(step):
                if self.max_wait is not None:
                    patience = max(0, self.max_wait - timer.seconds.get(WAITING_FOR_OLDEST, 0))
                if patience == 0 or not self.ledger.would_strand(tickets):
                    return tickets
            assert self._under_way, "the step lacks groups, and none is under way"
            start = time.perf_counter()
            wait(self._under_way, patience, FIRST_COMPLETED)
            if tickets:
                timer.seconds[WAITING_FOR_OLDEST] += time.perf_counter() - start


def _groups(tickets: list[PendingGroup]) -> list[Group]:
    return [ticket.group for ticket in sorted(tickets, key=lambda ticket: ticket.position) if ticket.group]
