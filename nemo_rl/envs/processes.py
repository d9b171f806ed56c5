"""The driver's side of the processes that run the user's episode code: tools, environment, simulated user or agent.

`EpisodeProcesses` keeps a fork server (`fork_server.py`), and gets a fresh process from it for each episode. In that
process, the driver calls the methods of `Program` (`program.py`).
"""

import asyncio
import os
import pickle
import socket
import tempfile
import threading
from collections.abc import AsyncIterator, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, suppress
from itertools import count
from multiprocessing.connection import Connection, Pipe
from typing import Any

from nemo_rl.base.failure import CRASH, CRASHED, TIMED_OUT, Failure
from nemo_rl.envs import fork_server
from nemo_rl.envs.fork_server import ANSWER_LENGTH, EPISODE_NUMBER
from nemo_rl.envs.program import Description
from nemo_rl.envs.program_source import ProgramSource
from nemo_rl.errors import UserError
from nemo_rl.runtime.children import ChildDied, ChildProcess, ChildTimedOut
from nemo_rl.runtime.user_code import IMPORT_SECONDS, SourceSnapshot

_STOP_REASONS = {TIMED_OUT: "timeout_seconds", CRASHED: "crash"}  # by kind of failure; any other kind is "error"
_SERVER_EXIT_SECONDS = 10  # how long a closing fork server gets to kill its episodes


class CodeFailed(Exception):
    """The user's code has raised, returned something wrong, hung or ended its process. `what` names that code."""

    def __init__(self, what: str, failure: Failure) -> None:
        self.stop_reason = _STOP_REASONS.get(failure.kind, "error")
        self.failure = Failure(f"{what} {failure.cause}", f"{what} {failure.kind}", failure.traceback)


def timed_out(seconds: float, symptom: str = "did not return") -> Failure:
    """Return the failure of code that has exceeded `env.timeout_seconds`."""
    return Failure(f"{symptom} within env.timeout_seconds={seconds:g}", TIMED_OUT)


class EpisodeProcess:
    """The connection to one episode's process."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader = reader
        self._writer = writer
        self.is_idle = True  # False while a call is unanswered. It stays False after a time-out or a crash

    async def ask(self, what: str, timeout_seconds: float | None, method: str, *arguments: Any) -> Any:
        """Call a method of `Program` and return its result. Raises `CodeFailed`, which names the code as `what`."""
        self.is_idle = False
        try:
            async with asyncio.timeout(timeout_seconds):
                self._writer.write(pickle.dumps((method, arguments)))
                (length,) = ANSWER_LENGTH.unpack(await self._reader.readexactly(ANSWER_LENGTH.size))
                answer = pickle.loads(await self._reader.readexactly(length))
                self.is_idle = True
        except TimeoutError:
            answer = timed_out(timeout_seconds or 0)
        except (EOFError, OSError):
            answer = CRASH
        if isinstance(answer, Failure):
            raise CodeFailed(what, answer)
        return answer


class _ForkServer:
    """The handle on a fork server. `child` has just been started, and is to load `source`."""

    def __init__(self, child: ChildProcess, source: ProgramSource) -> None:
        self._child = child
        try:
            child.ask(source, IMPORT_SECONDS)
        except ChildTimedOut:
            raise UserError(f"Importing {source.what} did not return within {IMPORT_SECONDS} s.") from None
        except ChildDied:
            raise UserError(f"Importing {source.what} {CRASH.cause}.") from None
        except BaseException:
            child.end()
            raise
        # From here on the connection is used as a plain socket, which can carry file descriptors.
        self._control = socket.socket(fileno=os.dup(child.connection.fileno()))
        child.connection.close()

    @property
    def alive(self) -> bool:
        return self._child.alive

    def start_episode(self, number: int) -> tuple[socket.socket, Connection]:
        """Return the connection to the episode's process, and its lifeline. Blocks while the server is far behind."""
        connection, episode_connection = socket.socketpair()
        episode_lifeline, lifeline = Pipe(duplex=False)
        # If the server has died, the episode finds its connection closed.
        with episode_connection, episode_lifeline, suppress(OSError):
            descriptors = [episode_connection.fileno(), episode_lifeline.fileno()]
            socket.send_fds(self._control, [EPISODE_NUMBER.pack(number)], descriptors)
        return connection, lifeline

    def end_episode(self, number: int) -> None:
        with suppress(OSError):
            self._control.sendall(EPISODE_NUMBER.pack(number))

    def close(self) -> None:
        self._control.close()
        self._child.end(grace_seconds=_SERVER_EXIT_SECONDS)


class EpisodeProcesses:
    """Starts a process for each episode. `description` says what the user's code offers and needs.

    Args:
        source: The user's code.
        withheld_variables: The environment variables that the processes do not get.
        snapshot_files: On another node, the `files` of the driver's `snapshot`.

    Raises:
        UserError: The code cannot be imported, or has the wrong signature.
    """

    def __init__(
        self, source: ProgramSource, withheld_variables: Collection[str], snapshot_files: Mapping[str, bytes] = {}
    ) -> None:
        self._source = source
        self._folder = tempfile.TemporaryDirectory(prefix="nemo_rl_episodes_", ignore_cleanup_errors=True)
        self.snapshot = SourceSnapshot.from_files(self._folder.name, snapshot_files)
        self._withheld_variables = withheld_variables
        self._episode_numbers = count()
        # A thread tells the server, in order, so that running episodes go on while hundreds of others are forked.
        self._sender = ThreadPoolExecutor(1, thread_name_prefix="episode starts")
        self._lock = threading.Lock()
        self._server = self._start_server()
        try:
            with ThreadPoolExecutor(1) as thread:  # the current thread may be running an event loop already
                self.description: Description = thread.submit(asyncio.run, self._describe()).result()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._server.close()
        self._folder.cleanup()

    def code(self) -> dict[str, str]:
        """Return digests of the code that was given as objects, and of the user's modules imported so far."""
        return dict(self._source.digests) | self.snapshot.digests()

    @asynccontextmanager
    async def start(self) -> AsyncIterator[EpisodeProcess]:
        """Start a process for one episode. After the block it is killed, with any programs that it has started."""
        server = self._server if self._server.alive else await asyncio.to_thread(self._restart_server)
        number = next(self._episode_numbers)
        try:
            connection, lifeline = await asyncio.wrap_future(self._sender.submit(server.start_episode, number))
            with lifeline:
                reader, writer = await asyncio.open_unix_connection(sock=connection)
                with closing(writer):
                    yield EpisodeProcess(reader, writer)
        finally:
            self._sender.submit(server.end_episode, number)

    def _start_server(self) -> _ForkServer:
        child = ChildProcess(fork_server.__name__, self._folder.name, without_variables=self._withheld_variables)
        return _ForkServer(child, self._source)

    def _restart_server(self) -> _ForkServer:
        with self._lock:
            if not self._server.alive:  # another episode may have restarted it meanwhile
                self._server.close()
                self._server = self._start_server()
            return self._server

    async def _describe(self) -> Description:
        try:
            async with self.start() as process:
                answer = await process.ask(self._source.what, IMPORT_SECONDS, "describe")
        except CodeFailed as failed:
            message = f"{failed.failure.cause}, before any episode.\n{failed.failure.traceback}"
            raise UserError(message.rstrip()) from None
        if isinstance(answer, UserError):
            raise answer
        return answer
