"""The episode host: the object on each node that plays the episodes that the driver sends it."""

import asyncio
import os
import pickle
import threading
import traceback
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from queue import SimpleQueue

from nemo_rl.base.secrets import secrets_of_environment
from nemo_rl.envs.builder import EnvironmentBuilder
from nemo_rl.envs.cluster.messages import Cancel, Finished, HostSetup, Play, SampleTurn, TurnSampled, take_all
from nemo_rl.errors import UserError
from nemo_rl.generation.protocol import Completion, Request
from nemo_rl.rollouts.runner import Environment, TokenCompleter

POLL_SECONDS = 5  # the longest that `EpisodeHost.receive` waits. Its return shows the driver that the host is alive
SILENCE_SECONDS = 120  # if the host or the driver hears nothing of the other for so long, it takes the other for lost


class EpisodeHost:
    """Plays episodes on an event loop in a thread of its own. The driver calls `send` and `receive` concurrently."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._environments: list[Environment] = []
        self._outbox = SimpleQueue[bytes]()
        self._loop = asyncio.new_event_loop()
        self._episodes: dict[int, asyncio.Task[None]] = {}
        self._request_ids = count()
        self._completions: dict[int, asyncio.Future[Completion]] = {}  # by request id
        self._driver_called = threading.Event()

    def start(self, pickled_setup: bytes) -> dict[str, str] | UserError:
        """Build the environments of a `HostSetup`. Return this node's secrets, which the driver must redact."""
        setup: HostSetup = pickle.loads(pickled_setup)
        os.environ.update(setup.variables)
        with suppress(OSError):  # a submitted job has its files in a different folder on each node
            os.chdir(setup.working_folder)
        builder = EnvironmentBuilder(self._stack)
        try:
            self._environments = list(map(builder.build, setup.specs, setup.snapshots))
        except UserError as error:
            return error
        threading.Thread(target=self._loop.run_forever, name="episodes", daemon=True).start()
        threading.Thread(target=self._exit_without_driver, name="watchdog", daemon=True).start()
        return secrets_of_environment()

    def send(self, messages: list[bytes]) -> None:
        """Take messages from the driver."""
        self._loop.call_soon_threadsafe(self._handle, list(map(pickle.loads, messages)))

    def receive(self) -> list[bytes]:
        """Wait for messages to the driver."""
        self._driver_called.set()
        return take_all(self._outbox, POLL_SECONDS)

    def close(self) -> None:
        """End the episodes' processes, and remove their temporary files."""
        self._stack.close()

    def _exit_without_driver(self) -> None:
        """On a node that has dropped out of the cluster, nothing else would end this process and its episodes."""
        while self._driver_called.wait(SILENCE_SECONDS):
            self._driver_called.clear()
        try:
            self.close()
        finally:
            os._exit(1)

    def _handle(self, messages: list[Play | Cancel | TurnSampled]) -> None:
        for message in messages:
            match message:
                case Play(episode):
                    self._episodes[episode] = asyncio.create_task(self._play(message))
                case Cancel(episode) if episode in self._episodes:
                    self._episodes.pop(episode).cancel()
                case TurnSampled(request_id, completion):
                    waiting = self._completions.get(request_id)
                    if waiting and not waiting.done():
                        waiting.set_result(completion)

    async def _play(self, play: Play) -> None:
        sampler = _DriverSampler(play.episode, self._ask_driver)
        complete = TokenCompleter(sampler, play.sampling, play.group_seed, play.number, play.group_size)
        try:
            episode = await self._environments[play.environment].play(play.problem, complete)
            finished = pickle.dumps(Finished(play.episode, episode))
        except UserError as error:
            finished = pickle.dumps(Finished(play.episode, error))
        except Exception:  # pickling would lose its traceback
            failure = RuntimeError(f"An episode host has failed:\n{traceback.format_exc()}")
            finished = pickle.dumps(Finished(play.episode, failure))
        finally:
            self._episodes.pop(play.episode, None)
        self._outbox.put(finished)

    async def _ask_driver(self, episode: int, request: Request) -> Completion:
        request_id = next(self._request_ids)
        self._completions[request_id] = self._loop.create_future()
        try:
            self._outbox.put(pickle.dumps(SampleTurn(episode, request_id, request)))
            return await self._completions[request_id]
        finally:
            del self._completions[request_id]


@dataclass(frozen=True)
class _DriverSampler:
    """Stands in for the driver's sampler in one episode."""

    episode: int
    ask_driver: Callable[[int, Request], Awaitable[Completion]]

    async def sample(self, request: Request) -> Completion:
        return await self.ask_driver(self.episode, request)
