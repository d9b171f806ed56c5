"""Which prompts may be sampled, and which groups a step must take, so that none is trained on past the age limit.

Step s updates the weights of version s - 1. A group that starts under version v is therefore due by step v + age + 1,
and a prompt starts only if the steps up to then have room for it.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nemo_rl.data.order import Schedule
from nemo_rl.rollouts.episode import Group


@dataclass(frozen=True)
class PendingGroup:
    """A prompt that has been drawn, and that no step has taken."""

    position: int  # in the schedule
    seed: int
    version: int = 0  # of the weights when it started; none of its tokens is older
    group: Group | None = None  # once it is scored


@dataclass(frozen=True)
class BufferState:
    """What a checkpoint holds of the ledger."""

    tickets: tuple[PendingGroup, ...] = ()
    last_draw: tuple[int, int] = (0, 0)  # the step that it was for, and how many draws for that step came before it


class StalenessScheduler:
    def __init__(self, schedule: Schedule[Any], age: int, seed: int, done: int, earlier: BufferState) -> None:
        """`earlier` is from after step `done`. Groups that a lower limit no longer allows are sampled again."""
        self._schedule, self._age, self._seed, self._last_draw = schedule, age, seed, earlier.last_draw
        self._used = schedule.position(done)  # the prompts that have been taken or discarded
        self._started: dict[int, PendingGroup] = {}  # by position, the earliest due first
        self._returned: list[PendingGroup] = []  # they start before any new prompt
        for ticket in earlier.tickets:
            if ticket.group and self._has_room(ticket, len(self._started)):
                self._started[ticket.position] = ticket
            else:
                self._returned.append(replace(ticket, group=None))

    @property
    def outstanding(self) -> BufferState:
        return BufferState((*self._started.values(), *self._returned), self._last_draw)

    def admit(self, step: int) -> list[PendingGroup]:
        """The prompts to start, now that the sampler has the weights that `step` updates."""
        admitted: list[PendingGroup] = []
        for due in range(step, min(step + self._age, len(self._schedule)) + 1):
            first = self._used + len(self._started) + len(admitted)
            room = max(0, self._schedule.position(due) - first)
            again, self._returned = self._returned[:room], self._returned[room:]
            admitted += again + self._draw(due, range(first + len(again), first + room))
        admitted = [replace(ticket, version=step - 1) for ticket in admitted]
        self._started |= {ticket.position: ticket for ticket in admitted}
        return admitted

    def finish(self, position: int, group: Group) -> None:
        self._started[position] = replace(self._started[position], group=group)

    def ready(self, step: int) -> list[PendingGroup] | None:
        """The oldest finished groups, if there are as many as `step` still needs."""
        count, tickets = self._schedule.position(step) - self._used, list(self._started.values())
        chosen = [ticket for ticket in tickets if ticket.group][:count]
        # A step without a reward ends the run. Failures often come back first, which must not be enough for that.
        if all(episode.score.failures for ticket in chosen if ticket.group for episode in ticket.group.episodes):
            chosen = [ticket for ticket in tickets[:count] if ticket.group]
        return chosen if len(chosen) == count else None

    def would_strand(self, chosen: list[PendingGroup]) -> bool:
        """Whether taking these now would leave an older group without a step to be trained in."""
        taken = {ticket.position for ticket in chosen}
        rest = (ticket for ticket in self._started.values() if ticket.position not in taken)
        return any(
            ticket.version < chosen[-1].version and not self._has_room(ticket, ahead)
            for ahead, ticket in enumerate(rest, len(chosen))
        )

    def take(self, tickets: list[PendingGroup]) -> None:
        self._used += len(tickets)
        for ticket in tickets:
            del self._started[ticket.position]

    def discard_overdue(self, step: int) -> list[PendingGroup]:
        """Give up the groups that no step after this one may train on."""
        overdue = [ticket for ticket in self._started.values() if ticket.version + self._age < step]
        self.take(overdue)
        self._schedule.skip(len(overdue))
        return overdue

    def _has_room(self, ticket: PendingGroup, ahead: int) -> bool:
        return self._used + ahead < self._schedule.position(ticket.version + self._age + 1)

    def _draw(self, step: int, positions: range) -> list[PendingGroup]:
        """Seeds follow from the step that a draw is for, so a prompt gets the same one at any age limit."""
        if not positions:
            return []
        last_step, number = self._last_draw
        step, number = self._last_draw = (step, 0) if step > last_step else (last_step, number + 1)
        key = (self._seed, step, number) if number else (self._seed, step)
        return list(map(PendingGroup, positions, group_seeds(key, len(positions))))


def group_seeds(key: tuple[int, ...], count: int, first: int = 0) -> list[int]:
    """`count` entries, from `first` on, of the list of seeds that `key` stands for."""
    return np.random.default_rng(key).integers(2**62, size=first + count)[first:].tolist()
