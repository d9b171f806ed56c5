"""Matching an agent's list of rewards with the turns of its episode.

An agent counts the replies that it has received. The episode's turns are in the order in which their sampling ended,
and include those that the agent did not wait for.
"""

import asyncio
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from nemo_rl.envs.transcript import Reply


@dataclass
class Deliveries:
    """The replies that an agent has received, by round: a stretch of time in which it has a request open."""

    _open_requests: int = 0
    _rounds: list[list[list[Reply]]] = field(default_factory=list)  # in each round, the choices of each request
    _delivered: set[asyncio.Task[list[Reply]]] = field(default_factory=set)

    @property
    def count(self) -> int:
        return sum(len(choices) for requests in self._rounds for choices in requests)

    @contextmanager
    def waiting(self) -> Iterator[None]:
        """The block in which a request waits for its replies."""
        if not self._open_requests:
            self._rounds.append([])
        self._open_requests += 1
        try:
            yield
        finally:
            self._open_requests -= 1

    def add(self, task: asyncio.Task[list[Reply]]) -> None:
        """Note that the replies of a finished task go to the agent. A retry gets them again, and does not count."""
        if task not in self._delivered:
            self._delivered.add(task)
            self._rounds[-1].append(task.result())

    def by_turn(self, rewards: Sequence[float], turns: Sequence[Reply]) -> tuple[float, ...]:
        """Given a reward for each reply that the agent has received, return one for each of the episode's `turns`."""
        number_of = {id(reply): number for number, reply in enumerate(turns)}
        remaining = iter(rewards)
        result = [0.0] * len(turns)
        for requests in self._rounds:
            given = {number_of[id(reply)]: next(remaining) for choices in requests for reply in choices}
            if len(requests) > 1:  # their order in the agent's list is unknown, so the last turn gets all their rewards
                given = {max(given): math.fsum(given.values())}
            for number, reward in given.items():
                result[number] = reward
        return tuple(result)
