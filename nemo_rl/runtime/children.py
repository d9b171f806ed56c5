"""Starting and talking to child processes. This is the one way to start a child that is not a Ray actor.

The parent makes a `ChildProcess`, which runs one of this package's modules as a script. That module calls
`init_child_process()`, and the two then exchange pickled messages. Tokenising, reward functions, episodes, the math
grader and `nemo-rl estimate` all use such children.

Unlike a child of `multiprocessing`, such a child never imports the user's script, and it cannot outlive its parent.
"""

import fcntl
import os
import signal
import subprocess
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self

from nemo_rl.base.streams import drop_unwritable_output

_LONGEST_POLL_SECONDS = 2**31 // 1000  # the system call counts milliseconds in 32 bits; this is 24 days


class ChildDied(Exception):
    """The child process exited or was killed before it answered."""


class ChildTimedOut(Exception):
    """The child process did not answer within the time limit, and has been killed."""


class ChildProcess:
    """The parent's handle on a process that runs `python -m module`. As a context manager, it ends the process.

    The child leads a new session, so Ctrl-C does not reach it, and `end` also kills the programs that it has started.

    Args:
        module: The module to run. It must call `init_child_process` first.
        arguments: Strings that the child finds in `ParentLink.arguments`.
        without_variables: Environment variables that the child does not inherit.
    """

    def __init__(self, module: str, *arguments: str, without_variables: Collection[str] = ()) -> None:
        self.connection, child_connection = Pipe()
        # The lifeline is a pipe that is never written to. It closes when this process dies, which kills the child.
        child_lifeline, self._lifeline = Pipe(duplex=False)
        environment = {name: value for name, value in os.environ.items() if name not in without_variables}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        with child_connection, child_lifeline:
            descriptors = [child_connection.fileno(), child_lifeline.fileno()]
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *map(str, descriptors), *arguments],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.end()

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, message: Any) -> None:
        """Send a picklable message. Raises `ChildDied`."""
        try:
            self.connection.send(message)
        except OSError as error:
            self.end()
            raise ChildDied from error

    def receive(self, timeout_seconds: float | None = None) -> Any:
        """Wait for the child's next message. If the message is an exception, raise it.

        Raises:
            ChildTimedOut: No message came within `timeout_seconds`. None waits without a limit.
            ChildDied: The child is gone.
        """
        try:
            if timeout_seconds is not None and not self.connection.poll(min(timeout_seconds, _LONGEST_POLL_SECONDS)):
                self.end()
                raise ChildTimedOut
            message = self.connection.recv()
        except (EOFError, OSError) as error:
            self.end()
            raise ChildDied from error
        if isinstance(message, Exception):
            raise message
        return message

    def ask(self, message: Any, timeout_seconds: float | None = None) -> Any:
        """`send` a message, and `receive` the answer."""
        self.send(message)
        return self.receive(timeout_seconds)

    def end(self, grace_seconds: float = 0) -> None:
        """Kill the child's process group, after giving the child `grace_seconds` to exit by itself.

        Any thread may call this, also repeatedly. A thread that is waiting in `receive` then gets `ChildDied`.
        """
        if grace_seconds:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(grace_seconds)
        if self._process.returncode is None:  # once a process has been waited for, its id may be reused
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


@dataclass(frozen=True)
class ParentLink:
    """The child's side of a `ChildProcess`."""

    connection: Connection
    arguments: list[str]
    _lifeline: int

    def send(self, message: Any) -> None:
        """Send a picklable message. If it is an exception, the parent raises it."""
        sys.stdout.flush()  # once it has its answer, the parent may kill this process at any time
        self.connection.send(message)

    def receive(self) -> Any:
        """Wait for the parent's next message. Raises EOFError or ConnectionError if the parent has closed its end."""
        return self.connection.recv()

    def release_lifeline(self) -> None:
        """Do not die with the parent. The child must then exit by itself when the connection closes."""
        os.close(self._lifeline)


def die_with_lifeline(lifeline: int) -> None:
    """Have the process group that this process leads end when the other end of the pipe `lifeline` closes.

    The kernel then sends SIGIO. A watching thread could not act while a user's function holds the GIL.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)


def init_child_process() -> ParentLink:
    """Connect a child process to its parent, and make it die when the parent does."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    lifeline = int(sys.argv[2])
    die_with_lifeline(lifeline)
    drop_unwritable_output()
    return ParentLink(connection, sys.argv[3:], lifeline)
