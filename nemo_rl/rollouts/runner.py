"""Running episodes side by side, and scoring each group as soon as it has ended."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data.problems import Problem
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rewards.outcomes import Call, Failure
from nemo_rl.rewards.pool import Rewards
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.summary import failures
from nemo_rl.tracking.samples import Sample
from nemo_rl.tracking.timer import Timer

# From a prompt and the most tokens to add, to the model's completion.
type Complete = Callable[[NDArray[np.int32], int], Awaitable[Completion]]


class Environment(Protocol):
    async def play(self, problem: Problem, complete: Complete) -> Episode: ...

    def reward_call(self, problem: Problem, episodes: Sequence[Episode]) -> Call: ...


@dataclass
class Runner:
    """Its event loop has a thread of its own, so a caller may have a loop too, as a notebook does."""

    _environment: Environment
    _rewards: Rewards
    _sampler: Callable[[], Sampler]  # asked before each use
    _report: Callable[[Failure, Sample], None]  # told of each failed reward
    _trainer_state: Callable[[], Mapping[str, Any]] = dict

    def __post_init__(self) -> None:
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel the episodes that are under way."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def greedy(self, problems: Sequence[Problem]) -> list[Group]:
        return self.collect(problems, (0,), 1, Sampling(temperature=0), Timer())

    def collect(
        self, problems: Sequence[Problem], seed: Sequence[int], size: int, sampling: Sampling, timer: Timer
    ) -> list[Group]:
        """A group of `size` episodes for each entry of `problems`, also where two are the same."""
        sampler, state = self._sampler(), self._trainer_state()
        start = generated = time.perf_counter()

        async def play(problem: Problem, seed: int, index: int) -> Episode:
            indices = count(index, size)  # each turn draws its own random numbers
            return await self._environment.play(
                problem, lambda prompt, limit: sampler.sample(Request(prompt, sampling, limit, seed, next(indices)))
            )

        async def group(problem: Problem, seed: int) -> Group:
            nonlocal generated
            episodes = await asyncio.gather(*(play(problem, seed, index) for index in range(size)))
            generated = time.perf_counter()
            sampler.router.forget(seed)
            call = replace(self._environment.reward_call(problem, episodes), seed=seed, trainer_state=state)
            scored = zip(episodes, await self._rewards.score(call), strict=True)
            return Group(problem, seed, tuple(replace(episode, score=score) for episode, score in scored))

        async def all_groups() -> list[Group]:
            seeds = np.random.default_rng(seed).integers(2**62, size=len(problems)).tolist()
            return await asyncio.gather(*map(group, problems, seeds))

        groups = asyncio.run_coroutine_threadsafe(all_groups(), self._loop).result()
        timer.seconds["generation"] += generated - start
        timer.seconds["reward_calculation"] += time.perf_counter() - generated
        for failure, sample in failures(groups):
            self._report(failure, sample)
        return groups

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())
