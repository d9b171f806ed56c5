"""The driver's part in episodes across the cluster: it gives each episode to a host, and has its turns sampled."""

import asyncio
import os
import pickle
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from nemo_rl.base.failure import Failure
from nemo_rl.data.problems import Problem
from nemo_rl.envs.builder import EnvironmentSpec
from nemo_rl.envs.cluster.hosts import Hosts
from nemo_rl.envs.cluster.link import HostLink
from nemo_rl.envs.cluster.messages import Cancel, Finished, HostSetup, Play, SampleTurn, TurnSampled
from nemo_rl.rollouts.episode import Episode, Interaction
from nemo_rl.rollouts.runner import Environment, ScoreCall, TokenCompleter, TurnSampler
from nemo_rl.rollouts.scores import Score
from nemo_rl.runtime.ray.placement import hub_login

# An episode that keeps losing its host may be the cause, for example by using up the memory. To find it without giving
# up its neighbours, ever fewer such suspects share a host. This is the share of a host that each attempt takes.
SHARES_BY_ATTEMPT = (0, 0, 1 / 16, 1 / 4, 1)


@dataclass
class _Attempt:
    """An episode that runs on a host."""

    link: HostLink
    sampler: TurnSampler
    result: asyncio.Future[Episode | None]  # None if the host is lost
    turns: set[asyncio.Task[None]] = field(default_factory=set)  # that are being sampled


class Scheduler:
    """Spreads the episodes of any number of environments over the hosts. `add` them all, and then `start`."""

    def __init__(self) -> None:
        self._specs: list[EnvironmentSpec] = []
        self._snapshots: list[Mapping[str, bytes]] = []
        self._hosts: Hosts | None = None
        self._loop: asyncio.AbstractEventLoop | None = None  # of the episodes. The fields below belong to it
        self._episode_numbers = count()
        self._attempts: dict[int, _Attempt] = {}
        self._loads = Counter[HostLink]()  # the number of running episodes
        self._taken_shares: dict[HostLink, float] = defaultdict(float)  # by suspects
        self._hosts_changed = asyncio.Event()

    def add(
        self, spec: EnvironmentSpec, snapshot_files: Mapping[str, bytes], scoring: Environment
    ) -> "ClusterEnvironment":
        """Return the environment of `spec`. Its episodes are played by the hosts, and scored here by `scoring`."""
        self._specs.append(spec)
        self._snapshots.append(snapshot_files)
        return ClusterEnvironment(self, len(self._specs) - 1, scoring)

    def start(self) -> int:
        """Start the hosts, and return their number. Raises UserError if the episode code does not start on a node."""
        names = {name for spec in self._specs for name in spec.config.pass_variables}
        variables = {name: os.environ[name] for name in names if name in os.environ}
        if any(spec.chat.encoder.image_processor for spec in self._specs):  # a host loads it by the model's name
            variables |= hub_login()
        setup = HostSetup(self._specs, self._snapshots, variables, os.getcwd())
        self._hosts = Hosts(
            pickle.dumps(setup),
            on_messages=lambda messages: self._call_on_loop(self._handle, messages),
            on_change=lambda: self._call_on_loop(self._notice_changed_hosts),
        )
        return len(self._hosts.ready())

    def close(self) -> None:
        if self._hosts:
            self._hosts.close()

    async def play(self, environment: int, problem: Problem, complete: TokenCompleter, share: float) -> Episode | None:
        """Play an episode on the least loaded host that has this `share` free. Return None if that host is lost."""
        loop = asyncio.get_running_loop()
        if loop is not self._loop:
            self._loop = loop
            self._hosts_changed = asyncio.Event()
        link = await self._least_loaded_host(share)
        number = next(self._episode_numbers)
        attempt = self._attempts[number] = _Attempt(link, complete.sampler, loop.create_future())
        self._loads[link] += 1
        self._taken_shares[link] += share
        try:
            seeds = complete.group_seed, complete.number, complete.group_size
            link.send(Play(number, environment, problem, complete.sampling, *seeds))
            episode = await attempt.result
            if episode is None and attempt.turns:  # the next attempt will send the engines the same requests
                await asyncio.wait(attempt.turns)
            return episode
        except BaseException:
            link.send(Cancel(number))
            raise
        finally:
            del self._attempts[number]
            self._loads[link] -= 1
            if share:
                self._taken_shares[link] -= share
                self._hosts_changed.set()
            for turn in attempt.turns:
                turn.cancel()

    async def _least_loaded_host(self, share: float) -> HostLink:
        assert self._hosts is not None
        while not (links := [link for link in self._hosts.ready() if self._taken_shares[link] + share <= 1]):
            self._hosts_changed.clear()
            await self._hosts_changed.wait()
        return min(links, key=lambda link: (self._loads[link] + 1) / link.node.cores)

    def _call_on_loop(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._loop:
            with suppress(RuntimeError):  # the loop has been closed, and its episodes have ended
                self._loop.call_soon_threadsafe(function, *arguments)

    def _notice_changed_hosts(self) -> None:
        self._hosts_changed.set()
        for attempt in self._attempts.values():
            if attempt.link.has_ended and not attempt.result.done():
                attempt.result.set_result(None)

    def _handle(self, messages: list[SampleTurn | Finished]) -> None:
        for message in messages:
            attempt = self._attempts.get(message.episode)
            if attempt is None or attempt.result.done():
                continue
            if isinstance(message, SampleTurn):
                turn = asyncio.create_task(_sample_turn(attempt, message))
                attempt.turns.add(turn)
                turn.add_done_callback(attempt.turns.discard)
            elif isinstance(message.result, Exception):
                attempt.result.set_exception(message.result)
            else:
                attempt.result.set_result(message.result)


async def _sample_turn(attempt: _Attempt, message: SampleTurn) -> None:
    try:
        attempt.link.send(TurnSampled(message.request_id, await attempt.sampler.sample(message.request)))
    except Exception as error:  # the generator has failed, which ends the step
        if not attempt.result.done():
            attempt.result.set_exception(error)


@dataclass(frozen=True)
class ClusterEnvironment:
    """Implements `Environment` for episodes that run on the hosts."""

    scheduler: Scheduler
    index: int  # among the scheduler's environments
    scoring: Environment

    @property
    def max_episodes(self) -> int | None:
        """How many episodes may run at once, on all nodes together."""
        return self.scoring.max_episodes

    async def play(self, problem: Problem, complete: TokenCompleter) -> Episode:
        """Run one episode. If its host is lost, start it again with the same seeds."""
        for share in SHARES_BY_ATTEMPT:
            episode = await self.scheduler.play(self.index, problem, complete, share)
            if episode is not None:
                return episode
        failure = Failure(f"An episode lost its host {len(SHARES_BY_ATTEMPT)} times in a row", "lost host")
        interaction = Interaction(problem.prompt, messages=[], opening=0, needs_rewards=False)
        return Episode(stop_reason="crash", score=Score(failures=[failure]), interaction=interaction)

    async def score(self, problem: Problem, episodes: Sequence[Episode], rewards: ScoreCall) -> list[Score]:
        return await self.scoring.score(problem, episodes, rewards)
