"""The fork server: a child process that imports the user's episode code once, and forks itself for each episode.

A fork costs milliseconds, and can hang or crash without harming other episodes. `processes.py` is the driver's side.

Only the server signals its forks, and only before it has waited for them. So it never signals a reused process id.
"""

import gc
import os
import pickle
import signal
import socket
import struct
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NoReturn

from nemo_rl.base.failure import Failure
from nemo_rl.compat.http_clients import import_lazy_modules
from nemo_rl.envs.content import WrongResult
from nemo_rl.envs.program import Program
from nemo_rl.envs.reward_values import UnusableReward
from nemo_rl.errors import UserError
from nemo_rl.runtime.children import die_with_lifeline, init_child_process
from nemo_rl.runtime.user_code import SourceSnapshot, UserImporter

# Each message to the server is an episode's number. With a socket and a lifeline attached it starts the episode, and
# without ends it. The lifeline ends the episode with the driver even if the server is killed first, as Ray may do.
EPISODE_NUMBER = struct.Struct("q")
# On the attached socket, the driver sends pickled calls. Each answer is a pickle too, preceded by its length.
ANSWER_LENGTH = struct.Struct("q")


def _fork_episodes(control: socket.socket, program: Program) -> None:
    """Start and kill episodes as the driver asks, until it closes `control`."""
    running: dict[int, int] = {}  # process ids by episode number
    unreaped: list[int] = []  # ids of killed processes that have yet to be waited for
    try:
        while True:
            message, descriptors, _, _ = socket.recv_fds(control, EPISODE_NUMBER.size, maxfds=2)
            if not message:
                return
            (number,) = EPISODE_NUMBER.unpack(message)
            if descriptors:
                with socket.socket(fileno=descriptors[0]) as connection, open(descriptors[1], "rb") as lifeline:
                    pid = os.fork()
                    if pid == 0:
                        control.close()
                        _serve_episode(connection, lifeline.fileno(), program)
                    running[number] = pid
                    with suppress(OSError):  # the fork sets its process group too; either may come first
                        os.setpgid(pid, pid)
            elif number in running:
                _kill_group(running[number])
                unreaped.append(running.pop(number))
            unreaped = [pid for pid in unreaped if os.waitpid(pid, os.WNOHANG)[0] == 0]
    finally:  # the driver has ended, in whatever way
        for pid in running.values():
            _kill_group(pid)


def _kill_group(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _serve_episode(connection: socket.socket, lifeline: int, program: Program) -> NoReturn:
    """In an episode's process: answer the driver's calls of `Program`'s methods until the process is killed."""
    try:
        os.setpgid(0, 0)
        die_with_lifeline(lifeline)
        connection.set_inheritable(False)
        torch = sys.modules.get("torch")
        if torch:
            torch.set_num_threads(1)  # OpenMP would wait for the server's threads, which a fork does not have
        calls = connection.makefile("rb")
        while True:
            method, arguments = pickle.load(calls)
            answer = pickle.dumps(_call(program, method, arguments))
            sys.stdout.flush()  # this process is killed without warning
            connection.sendall(ANSWER_LENGTH.pack(len(answer)) + answer)
    finally:
        os._exit(1)


def _call(program: Program, method: str, arguments: Sequence[Any]) -> Any:
    """Return the method's result, or a `Failure`. A UserError of `describe` is returned for the driver to raise."""
    try:
        return getattr(program, method)(*arguments)
    except WrongResult as error:
        return Failure(str(error), "result")
    except UnusableReward as error:
        return error.failure
    except BaseException as error:
        if isinstance(error, UserError) and method == "describe":
            return error
        return Failure.of(error)


def _main() -> None:
    parent = init_child_process()
    importer = UserImporter(SourceSnapshot(parent.arguments[0]))
    importer.install()
    try:
        program = parent.receive().load(importer)  # it is sent a `ProgramSource`
    except UserError as error:
        parent.send(error)
        return
    import_lazy_modules()
    parent.release_lifeline()  # if the driver dies, this process must live long enough to kill the episodes
    parent.send(None)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # merely importing NumPy starts threads
    gc.freeze()  # or each fork's first garbage collection would write to, and so copy, every page
    with suppress(ConnectionError):
        _fork_episodes(socket.socket(fileno=parent.connection.fileno()), program)
    os._exit(0)


if __name__ == "__main__":
    _main()
