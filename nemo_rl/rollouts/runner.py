"""Running episodes side by side, and scoring each group as soon as it has ended."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data.problems import Problem
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rewards.outcomes import Call, Failure, Score
from nemo_rl.rewards.pool import Rewards
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.summary import failures, faults
from nemo_rl.tracking.samples import Sample
from nemo_rl.tracking.timer import Timer

type ScoreCall = Callable[[Call], Awaitable[list[Score]]]


@dataclass
class Complete:
    """The model, as one episode of a group calls it."""

    sampler: Sampler
    sampling: Sampling
    group_seed: int
    number: int
    group_size: int
    _turns: int = 0

    @property
    def seed(self) -> int:
        """For the users' code of this episode."""
        return self.group_seed + self.number

    def __call__(
        self, prompt: NDArray[np.int32], limit: int, stop_strings: Sequence[str] = (), is_last: bool = True
    ) -> Awaitable[Completion]:
        """Add up to `limit` tokens. Each turn draws its own random numbers."""
        index, self._turns = self.number + self._turns * self.group_size, self._turns + 1
        episode = None if is_last else self.number
        request = Request(prompt, self.sampling, limit, self.group_seed, index, tuple(stop_strings), episode)
        return self.sampler.sample(request)


class Environment(Protocol):
    @property
    def max_episodes(self) -> int | None:
        """How many may be under way at once."""

    async def play(self, problem: Problem, complete: Complete) -> Episode: ...

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]: ...


@dataclass
class Runner:
    """Its event loop has a thread of its own, so a caller may have a loop too, as a notebook does."""

    _environment: Environment
    _rewards: Rewards
    _sampler: Callable[[], Sampler]  # asked before each use
    _report: Callable[[Failure, Sample], None]  # told of each failed reward, and each fault in an episode
    _trainer_state: Callable[[], Mapping[str, Any]] = dict

    def __post_init__(self) -> None:
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        limit = self._environment.max_episodes
        self._room = asyncio.Semaphore(limit) if limit else nullcontext()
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
            async with self._room:
                return await self._environment.play(problem, Complete(sampler, sampling, seed, index, size))

        async def group(problem: Problem, seed: int) -> Group:
            nonlocal generated
            episodes = await asyncio.gather(*(play(problem, seed, index) for index in range(size)))
            generated = time.perf_counter()
            sampler.release(seed)
            scores = await self._environment.score(
                problem, episodes, lambda call: self._rewards.score(replace(call, seed=seed, trainer_state=state))
            )
            scored = zip(episodes, scores, strict=True)
            return Group(problem, seed, tuple(replace(episode, score=score) for episode, score in scored))

        async def all_groups() -> list[Group]:
            seeds = np.random.default_rng(seed).integers(2**62, size=len(problems)).tolist()
            groups = await asyncio.gather(*map(group, problems, seeds))
            await sampler.drain()
            return groups

        groups = asyncio.run_coroutine_threadsafe(all_groups(), self._loop).result()
        timer.seconds["generation"] += generated - start
        timer.seconds["reward_calculation"] += time.perf_counter() - generated
        for failure, sample in (*faults(groups), *failures(groups)):
            self._report(failure, sample)
        return groups

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())
