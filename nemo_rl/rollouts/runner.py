"""Playing episodes side by side, and scoring each group as soon as its last episode has ended.

Episodes are coroutines on one event loop. The loop has a thread of its own, so that episodes go on while the policy
trains, and so that the caller may have an event loop too, as a notebook does.
"""

import asyncio
import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Collection, Coroutine, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from nemo_rl.base.failure import Failure
from nemo_rl.base.image import Images
from nemo_rl.chat.image_views import find_images
from nemo_rl.data.problems import Problem
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts.episode import Episode, Group, with_floors
from nemo_rl.rollouts.scores import Call, Score
from nemo_rl.rollouts.summary import failures, faults
from nemo_rl.tracking.metrics import Timer
from nemo_rl.tracking.samples import Sample

MAX_GROUPS_WITH_IMAGES = 256  # how many of them `Runner.collect` has under way at once

type ScoreCall = Callable[[Call], Awaitable[list[Score]]]


def group_seeds(key: tuple[int, ...], count: int) -> list[int]:
    """Return `count` group seeds from the random stream that `key` seeds."""
    return np.random.default_rng(key).integers(2**62, size=count).tolist()


class TurnSampler(Protocol):
    """The `Sampler`, or what stands in for it on another node."""

    async def sample(self, request: Request, /) -> Completion: ...


@dataclass
class TokenCompleter:
    """What one episode calls to have the model sample a turn. It gives each turn its own random stream."""

    sampler: TurnSampler
    sampling: Sampling
    group_seed: int
    number: int  # of the episode within its group
    group_size: int
    _turns_taken: int = 0

    @property
    def seed(self) -> int:
        """The seed for the user's code in this episode. It is independent of `group_seed`, which picks the task."""
        return int(np.random.default_rng((self.group_seed, self.number + 1)).integers(2**62))

    def __call__(
        self,
        prompt: NDArray[np.int32],
        limit: int,
        stop_strings: Sequence[str] = (),
        is_last: bool = True,
        images: Images = (),
    ) -> Awaitable[Completion]:
        """Sample up to `limit` tokens. Unless the turn `is_last`, the engine keeps its cache for the next one."""
        request = Request(
            prompt=prompt,
            sampling=self.sampling,
            max_new_tokens=limit,
            seed=self.group_seed,
            index=self.number + self._turns_taken * self.group_size,
            stop_strings=tuple(stop_strings),
            episode=None if is_last else self.number,
            images=images,
        )
        self._turns_taken += 1
        return self.sampler.sample(request)


class Environment(Protocol):
    """A kind of episode. `envs/single_turn.py` is the smallest."""

    @property
    def max_episodes(self) -> int | None:
        """How many may be under way at once."""

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode: ...

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]: ...


class RewardFunctions(Protocol):
    """What the runner needs of `envs.rewards.pool.Rewards`."""

    async def score(self, call: Call, /) -> list[Score]: ...


class Tasks(Protocol):
    """What the runner needs of `run.task.Task`: the environment and the rewards of each problem's data set."""

    def environment_of(self, problem: Problem, /) -> Environment: ...

    def rewards_of(self, problem: Problem, /) -> RewardFunctions: ...

    def wait_for_any(self, futures: Collection[Future[Any]], timeout_seconds: float | None = None, /) -> object: ...


@dataclass(frozen=True)
class GroupRequest:
    """A group of episodes to play."""

    problem: Problem
    seed: int  # no other group under way may have it
    size: int
    sampling: Sampling


def _next_requests(requests: Iterator[GroupRequest], most_with_images: int) -> list[GroupRequest]:
    """Take requests until so many of them have images, or there are no more."""
    taken = []
    for request in requests:
        taken.append(request)
        problem = request.problem
        most_with_images -= bool(problem.images or find_images([problem.row.columns, problem.prompt]))
        if not most_with_images:
            break
    return taken


class Runner:
    """Plays and scores groups of episodes. Its methods are for the training loop's thread."""

    def __init__(
        self,
        tasks: Tasks,
        get_sampler: Callable[[], Sampler],
        report_failure: Callable[[Failure, Sample], None],
        trainer_state: Callable[[], Mapping[str, Any]] = dict,
    ) -> None:
        """
        Args:
            get_sampler: Is called before each wait, and gives the engines the newest weights.
            report_failure: Is told of each failed reward, and of each fault in an episode.
            trainer_state: Gives the run's progress, for reward functions that ask for it.
        """
        self._tasks = tasks
        self._get_sampler = get_sampler
        self._report_failure = report_failure
        self._trainer_state = trainer_state
        self._episode_slots: dict[int, asyncio.Semaphore] = {}  # environments with the same limit share it
        self._groups_under_way = 0
        self._last_episode_ended = self._count_last_changed = time.perf_counter()
        self._idle_seconds = 0.0
        self._loop = asyncio.new_event_loop()
        self._closed = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Cancel the episodes that are under way."""
        self._loop.call_soon_threadsafe(self._closed.set)
        self._thread.join()

    def collect(
        self, requests: Iterable[GroupRequest], keep: Callable[[Group], Group] = lambda group: group
    ) -> list[Group]:
        """Play these groups, and wait for all of them.

        Args:
            requests: They start together, unless many have images. Then they are read only as earlier ones finish.
            keep: Is given each group as soon as it is scored, and returns what to keep of it.
        """
        unstarted = iter(requests)
        numbers = itertools.count()
        under_way: dict[Future[Group], int] = {}  # each with its place among the requests
        finished: dict[int, Group] = {}
        with self.waiting(Timer()):
            while True:
                # Groups that start together are sampled more efficiently, so wait until there is room for many.
                if len(under_way) <= MAX_GROUPS_WITH_IMAGES // 2:
                    to_start = _next_requests(unstarted, MAX_GROUPS_WITH_IMAGES - len(under_way))
                    under_way |= zip(self.start(to_start) if to_start else [], numbers, strict=False)
                if not under_way:
                    break
                self.wait_for_any(under_way)
                for future in [future for future in under_way if future.done()]:
                    finished[under_way.pop(future)] = keep(future.result())  # the first error ends the wait
        groups = [finished[number] for number in sorted(finished)]
        self.report(groups)
        return groups

    @contextmanager
    def waiting(self, timer: Timer) -> Iterator[None]:
        """The block in which to start groups and wait for them. Unfinished ones go on after it.

        The engines get the newest weights first. A lost engine is replaced only within this block, because its
        replacement needs weights from the policy, which may be training at other times.
        """
        self._sampler = self._get_sampler()
        start = time.perf_counter()
        self._await(self._sampler.allow_recovery(True))
        yield
        self._await(self._end_wait())
        generation_ended = max(start, self._last_episode_ended)
        timer.seconds["generation"] += generation_ended - start
        timer.seconds["reward_calculation"] += time.perf_counter() - generation_ended

    def start(self, requests: Sequence[GroupRequest]) -> list[Future[Group]]:
        """Start these groups. Cancelling a future ends its episodes."""
        state = self._trainer_state()

        async def start_together() -> list[Future[Group]]:  # so that their requests reach the engines in one call
            groups = (self._play_group(request, state) for request in requests)
            return [asyncio.run_coroutine_threadsafe(group, self._loop) for group in groups]

        return self._await(start_together())

    def wait_for_any(self, groups: Collection[Future[Group]], timeout_seconds: float | None = None) -> None:
        """Wait until one of these groups is scored. With the local runtime, reward functions run within this call."""
        self._tasks.wait_for_any(groups, timeout_seconds)

    def report(self, groups: Sequence[Group]) -> None:
        """Show the failures of these groups."""
        for failure, sample in (*faults(groups), *failures(groups)):
            self._report_failure(failure, sample)

    def idle_seconds(self) -> float:
        """For how long no group has been under way, since the last call."""

        async def read_and_reset() -> float:
            self._count_groups(0)
            seconds = self._idle_seconds
            self._idle_seconds = 0.0
            return seconds

        return self._await(read_and_reset())

    async def _play_group(self, request: GroupRequest, state: Mapping[str, Any]) -> Group:
        problem, seed, size = request.problem, request.seed, request.size
        sampler = self._sampler
        environment = self._tasks.environment_of(problem)
        limit = environment.max_episodes
        slots = self._episode_slots.setdefault(limit, asyncio.Semaphore(limit)) if limit else nullcontext()

        async def play(number: int) -> Episode:
            async with slots:
                return await environment.play(problem, TokenCompleter(sampler, request.sampling, seed, number, size))

        def score(call: Call) -> Awaitable[list[Score]]:
            return self._tasks.rewards_of(problem).score(replace(call, seed=seed, trainer_state=state))

        self._count_groups(+1)
        try:
            try:
                episodes = await asyncio.gather(*map(play, range(size)))
            finally:
                sampler.release(seed)
            self._last_episode_ended = time.perf_counter()
            scores = await environment.score(problem, episodes, score)
        finally:
            self._count_groups(-1)
        scored = [replace(episode, score=score) for episode, score in zip(episodes, scores, strict=True)]
        return Group(problem, seed, tuple(with_floors(scored)))

    def _count_groups(self, change: int) -> None:
        now = time.perf_counter()
        if not self._groups_under_way:
            self._idle_seconds += now - self._count_last_changed
        self._groups_under_way += change
        self._count_last_changed = now

    async def _end_wait(self) -> None:
        if not self._groups_under_way:  # the engines may be put to sleep next
            await self._sampler.drain()
        await self._sampler.allow_recovery(False)

    def _await[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine on the episodes' loop, and wait for it."""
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
