"""Running episodes side by side, and scoring each group as soon as it has ended."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future, as_completed
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data.problems import Problem
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Episode, Group
from nemo_rl.rollouts.floors import with_floors
from nemo_rl.rollouts.scheduler import group_seeds
from nemo_rl.rollouts.scores import Call, Failure, Score
from nemo_rl.rollouts.summary import failures, faults
from nemo_rl.tracking.samples import Sample
from nemo_rl.tracking.timer import Timer

type ScoreCall = Callable[[Call], Awaitable[list[Score]]]


@dataclass
class TokenCompleter:
    """The model, as one episode of a group calls it."""

    sampler: Sampler
    sampling: Sampling
    group_seed: int
    number: int
    group_size: int
    _turns: int = 0

    @property
    def seed(self) -> int:
        """For the users' code of this episode. It is independent of `group_seed`, with which a task is drawn."""
        return int(np.random.default_rng((self.group_seed, self.number + 1)).integers(2**62))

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

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode: ...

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
        self._groups = 0  # under way
        self._generated = self._idle_since = time.perf_counter()  # when the last episode ended, and the last group
        self._idle = 0.0
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel the episodes that are under way."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def greedy(self, problems: Sequence[Problem], first: int = 0) -> list[Group]:
        return self.collect(problems, (0,), 1, Sampling(temperature=0), Timer(), first)

    def collect(
        self,
        problems: Sequence[Problem],
        seed: tuple[int, ...],
        size: int,
        sampling: Sampling,
        timer: Timer,
        first: int = 0,
    ) -> list[Group]:
        """A group of `size` episodes for each entry of `problems`, also where two are the same.

        When a list is collected in parts, `first` is where this part begins, so that each problem has its own seed.
        """
        with self.waiting(timer):
            seeds = group_seeds(seed, len(problems), first)
            futures = self.start(dict(zip(seeds, problems, strict=True)), size, sampling)
            for future in as_completed(futures):
                future.result()
        self.report(groups := [future.result() for future in futures])
        return groups

    def sample(self, requests: Sequence[Request]) -> list[Completion]:
        """Bare completions, outside any episode."""

        async def complete() -> list[Completion]:
            completions = await asyncio.gather(*map(self._current.sample, requests))
            for request in requests:
                self._current.release(request.seed)
            return completions

        with self.waiting(Timer()):
            return self._await(complete())

    @contextmanager
    def waiting(self, timer: Timer) -> Iterator[None]:
        """The block in which to start groups and wait for them. They go on after it.

        The sampler gets the newest weights first. Only in here may it ask for them again, to replace a lost engine.
        """
        self._current = sampler = self._sampler()
        start = time.perf_counter()
        self._await(sampler.allow_recovery(True))
        yield
        self._await(self._end_wait())
        generated = max(start, self._generated)
        timer.seconds["generation"] += generated - start
        timer.seconds["reward_calculation"] += time.perf_counter() - generated

    def start(self, problems: Mapping[int, Problem], size: int, sampling: Sampling) -> list[Future[Group]]:
        """A group for each problem, by its seed. Cancelling a future ends its episodes."""
        state = self._trainer_state()

        async def together() -> list[Future[Group]]:
            groups = (self._group(problem, seed, size, sampling, state) for seed, problem in problems.items())
            return [asyncio.run_coroutine_threadsafe(group, self._loop) for group in groups]

        return self._await(together())

    def report(self, groups: Sequence[Group]) -> None:
        for failure, sample in (*faults(groups), *failures(groups)):
            self._report(failure, sample)

    def idle_seconds(self) -> float:
        """How long no group has been under way, since the last call."""

        async def take() -> float:
            self._count(0)
            idle, self._idle = self._idle, 0.0
            return idle

        return self._await(take())

    async def _group(
        self, problem: Problem, seed: int, size: int, sampling: Sampling, state: Mapping[str, Any]
    ) -> Group:
        sampler = self._current

        async def play(index: int) -> Episode:
            async with self._room:
                return await self._environment.play(problem, TokenCompleter(sampler, sampling, seed, index, size))

        self._count(1)
        try:
            try:
                episodes = await asyncio.gather(*map(play, range(size)))
            finally:
                sampler.release(seed)
            self._generated = time.perf_counter()
            scores = await self._environment.score(
                problem, episodes, lambda call: self._rewards.score(replace(call, seed=seed, trainer_state=state))
            )
        finally:
            self._count(-1)
        scored = [replace(episode, score=score) for episode, score in zip(episodes, scores, strict=True)]
        return Group(problem, seed, tuple(with_floors(scored)))

    def _count(self, change: int) -> None:
        now = time.perf_counter()
        self._idle += 0 if self._groups else now - self._idle_since
        self._groups, self._idle_since = self._groups + change, now

    async def _end_wait(self) -> None:
        if not self._groups:  # the engines may be put to sleep next
            await self._current.drain()
        await self._current.allow_recovery(False)

    def _await[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._until_closed())

    async def _until_closed(self) -> None:
        await self._closed.wait()
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:  # an episode that ends may start another task
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
