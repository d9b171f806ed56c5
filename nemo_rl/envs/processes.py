"""The driver's side of the processes in which the users' code of episodes runs."""

import asyncio
import os
import pickle
import socket
import subprocess
import tempfile
import threading
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from itertools import count
from typing import Any

from nemo_rl.base.secrets import RUN_CREDENTIALS
from nemo_rl.envs import forker
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.forker import NUMBER
from nemo_rl.envs.program import Description
from nemo_rl.envs.rewards.fingerprint import object_digest
from nemo_rl.envs.rewards.loading import pickled
from nemo_rl.envs.rewards.process import CRASHED, IMPORT_SECONDS, TIMED_OUT, UserProcess
from nemo_rl.envs.rewards.sources import KeptSources
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Failure


class CodeFailed(Exception):
    """The users' code has raised, returned something wrong, hung or ended its process."""

    def __init__(self, what: str, failure: Failure) -> None:
        self.stop_reason = {TIMED_OUT: "timeout_seconds", CRASHED: "crash"}.get(failure.kind, "error")
        self.failure = Failure(f"{what} {failure.cause}", f"{what} {failure.kind}", failure.traceback)


def timed_out(seconds: float, how: str = "did not return") -> Failure:
    return Failure(f"{how} within env.timeout_seconds={seconds:g}", TIMED_OUT)


class EpisodeProcess:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self.is_idle = True  # False while it owes an answer

    async def ask(self, what: str, seconds: float | None, method: str, *arguments: Any) -> Any:
        """Call a method of `Program`. Raises `CodeFailed`, whose message names the code as `what`."""
        self.is_idle = False
        try:
            async with asyncio.timeout(seconds):
                self._writer.write(pickle.dumps((method, arguments)))
                (size,) = NUMBER.unpack(await self._reader.readexactly(NUMBER.size))
                answer, self.is_idle = pickle.loads(await self._reader.readexactly(size)), True
        except TimeoutError:
            answer = timed_out(seconds or 0)
        except (EOFError, OSError):
            answer = Failure("ended its process", CRASHED)
        if isinstance(answer, Failure):
            raise CodeFailed(what, answer)
        return answer


class _Forker(UserProcess):
    def __init__(self, sources: str, what: str, code: tuple[Any, ...], without_variables: Collection[str]) -> None:
        super().__init__(forker.__name__, sources, without_variables)
        try:
            if isinstance(failure := self._ask(code, IMPORT_SECONDS), Failure):
                raise UserError(f"Importing {what} {failure.cause}.")
        except BaseException:
            self.end()
            raise
        self._control = socket.socket(fileno=os.dup(self._connection.fileno()))
        self._connection.close()

    def send(self, number: int, *descriptors: int) -> None:
        with suppress(OSError):  # if it has died, the episode finds its socket closed
            socket.send_fds(self._control, [NUMBER.pack(number)], descriptors)

    def close(self) -> None:
        self._control.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(10)  # for it to end the episodes
        self.end()


class EpisodeProcesses:
    """Raises unless the code that `config` names can be imported, or is among `objects`, and can be called."""

    def __init__(self, config: EnvConfig, objects: Mapping[str, Callable[..., Any]] = {}) -> None:
        what = " and ".join(f"env.{key}" for key in config.program)
        code = config.program, list(objects), pickled(f"The code of {what}", list(objects.values()))
        self._digests = {name: object_digest(given) for name, given in objects.items()}
        self._sources = tempfile.TemporaryDirectory(prefix="nemo_rl_episodes_", ignore_cleanup_errors=True)
        withheld = set(RUN_CREDENTIALS) - set(config.pass_variables)  # a tool may show the model its environment
        self._start = lambda: _Forker(self._sources.name, what, code, withheld)
        self._forker, self._numbers, self._lock = self._start(), count(), threading.Lock()
        try:
            with ThreadPoolExecutor(1) as thread:  # this one may have an event loop already
                self.description: Description = thread.submit(asyncio.run, self._describe(what)).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._forker.close()
        self._sources.cleanup()

    def code(self) -> dict[str, str]:
        """As `Rewards.code`."""
        return self._digests | KeptSources(self._sources.name).digests()

    @asynccontextmanager
    async def start(self) -> AsyncIterator[EpisodeProcess]:
        """A process for one episode. Afterwards it is killed, with all that it has started."""
        own = self._forker if self._forker.alive else await asyncio.to_thread(self._restart)
        number, (ours, theirs) = next(self._numbers), socket.socketpair()
        try:
            with theirs:
                own.send(number, theirs.fileno())
            reader, writer = await asyncio.open_unix_connection(sock=ours)
            with closing(writer):
                yield EpisodeProcess(reader, writer)
        finally:
            own.send(number)

    def _restart(self) -> _Forker:
        with self._lock:
            if not self._forker.alive:
                self._forker.close()
                self._forker = self._start()
            return self._forker

    async def _describe(self, what: str) -> Description:
        try:
            async with self.start() as process:
                answer = await process.ask(what, IMPORT_SECONDS, "describe")
                if isinstance(answer, UserError):
                    raise answer
                return answer
        except CodeFailed as failed:
            raise UserError(
                f"{failed.failure.cause}, before any episode.\n{failed.failure.traceback}".rstrip()
            ) from None
