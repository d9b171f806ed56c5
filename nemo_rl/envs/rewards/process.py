"""A process that runs reward functions, and that can be ended when one never returns."""

import asyncio
import fcntl
import os
import signal
import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from nemo_rl.base.streams import drop_unwritable_output
from nemo_rl.envs.rewards.functions import Function
from nemo_rl.envs.rewards.sources import KeptSources
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call, Failure, Outcome
from nemo_rl.runtime.children import start_module

TIMED_OUT, CRASHED = "time-out", "crash"  # kinds of failure
IMPORT_SECONDS = 600  # a function may load a model
_LONGEST_POLL = 2**31 // 1000  # the system call counts milliseconds in 32 bits; this is 24 days


class UserProcess:
    """It runs one of our modules, which begins with `settle`."""

    def __init__(self, module: str, sources: str, without_variables: Collection[str] = ()) -> None:
        """`sources` is the folder of `KeptSources`."""
        self._connection, theirs = Pipe()
        lifeline, self._lifeline = Pipe(duplex=False)
        self._process = start_module(module, [theirs, lifeline], sources, without_variables=without_variables)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def end(self) -> None:
        if self._process.returncode is None:  # once it has been waited for, its id may be another's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _ask(self, message: Any, seconds: float) -> Any:
        try:
            self._connection.send(message)
            if not self._connection.poll(min(seconds, _LONGEST_POLL)):
                self.end()
                return Failure(f"did not return within {seconds:g} s", TIMED_OUT)
            answer = self._connection.recv()
        except (EOFError, OSError):
            self.end()
            return Failure("ended its process", CRASHED)
        if isinstance(answer, UserError):
            raise answer
        return answer


class RewardProcess(UserProcess):
    def __init__(self, sources: str) -> None:
        super().__init__(__name__, sources)

    def load(self, names: Mapping[str, bytes | None], columns: Sequence[str]) -> None:
        """With each name comes the pickled function, if it was given as an object."""
        if isinstance(failure := self._ask((names, columns), IMPORT_SECONDS), Failure):
            raise UserError(f"Importing env.reward={','.join(names)} {failure.cause}.")

    def call(self, name: str, call: Call, seconds: float) -> list[Outcome] | Failure:
        return self._ask((name, call), seconds)


def settle() -> tuple[Connection, int, KeptSources]:
    """In a `UserProcess`: the connection to the driver, the lifeline by which it dies with that, and the sources."""
    connection, lifeline, sources = Connection(int(sys.argv[1])), int(sys.argv[2]), KeptSources(sys.argv[3])
    # When the driver's end closes, the kernel signals this whole group. No thread could while a function has the GIL.
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.set_inheritable(connection.fileno(), False)
    drop_unwritable_output()
    sources.install()
    return connection, lifeline, sources


def _serve() -> None:
    connection, _, sources = settle()
    functions: dict[str, Function] = {}
    with asyncio.Runner() as loop, suppress(EOFError, ConnectionError):
        while True:
            first, second = connection.recv()
            answer: Any = None
            try:
                if functions:
                    answer = functions[first](second)
                else:
                    functions = {name: Function(name, own, second, loop, sources) for name, own in first.items()}
            except UserError as error:
                answer = error
            sys.stdout.flush()  # this process is ended without warning
            connection.send(answer)


if __name__ == "__main__":
    _serve()
