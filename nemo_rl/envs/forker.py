"""The process that imports the users' code once, and forks a copy of itself for each episode.

A copy costs milliseconds, and can hang or crash without harm to the others. Only this process signals its children,
before it has waited for them, so no id can have gone to another.
"""

import gc
import importlib
import os
import pickle
import signal
import socket
import struct
import sys
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NoReturn

from nemo_rl.envs.program import Program, WrongResult
from nemo_rl.envs.rewards.loading import load, unpickled
from nemo_rl.envs.rewards.process import settle
from nemo_rl.envs.rewards.sources import KeptSources
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Failure

# An episode's number: with a socket to start it, and without to end it. Also the length that precedes an answer.
NUMBER = struct.Struct("q")


def _load(sources: KeptSources, names: Mapping[str, Sequence[str]], given: Sequence[str], payload: bytes) -> Program:
    """`given` are the names of the objects in `payload`."""
    objects = dict(zip(given, unpickled(next(iter(names)), payload), strict=True))
    found = {
        key: [objects[name] if name in objects else load(key, name, sources)[0] for name in own]
        for key, own in names.items()
    }
    tools = [tool for own in found.pop("tools", []) for tool in (own if isinstance(own, list | tuple) else [own])]
    if "openai" in sys.modules:  # its client imports this on first use, which would cost each episode a second
        with suppress(ImportError):
            importlib.import_module("openai.resources.chat")
    return Program(tools, **{key: own for key, (own,) in found.items()})


def _fork_episodes(control: socket.socket, program: Program) -> None:
    children: dict[int, int] = {}
    killed: list[int] = []
    try:
        while (received := socket.recv_fds(control, NUMBER.size, 1))[0]:
            (number,), descriptors = NUMBER.unpack(received[0]), received[1]
            if descriptors:
                with socket.socket(fileno=descriptors[0]) as connection:
                    if not (child := os.fork()):
                        control.close()
                        _serve(connection, program)
                    children[number] = child
                    with suppress(OSError):  # the child does so too, and either may come first
                        os.setpgid(child, child)
            elif number in children:
                _kill(children[number])
                killed.append(children.pop(number))
            killed = [child for child in killed if not os.waitpid(child, os.WNOHANG)[0]]
    finally:  # the driver has ended, in whatever way
        for child in children.values():
            _kill(child)


def _kill(child: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child, signal.SIGKILL)


def _serve(connection: socket.socket, program: Program) -> NoReturn:
    try:
        os.setpgid(0, 0)
        connection.set_inheritable(False)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP would wait for the threads of the process that this is a copy of
        commands = connection.makefile("rb")
        while True:
            answer = pickle.dumps(_answer(program, *pickle.load(commands)))
            sys.stdout.flush()  # this process is ended without warning
            connection.sendall(NUMBER.pack(len(answer)) + answer)
    finally:
        os._exit(1)


def _answer(program: Program, method: str, arguments: Sequence[Any]) -> Any:
    try:
        return getattr(program, method)(*arguments)
    except WrongResult as wrong:
        return Failure(str(wrong), "result")
    except BaseException as error:
        return error if isinstance(error, UserError) and method == "describe" else Failure.of(error)


def _main() -> None:
    connection, lifeline, sources = settle()
    try:
        program = _load(sources, *connection.recv())
    except UserError as error:
        return connection.send(error)
    sys.stdout.flush()
    os.close(lifeline)  # from here on, this process outlives the driver by long enough to end the episodes
    connection.send(None)
    warnings.filterwarnings("ignore", ".*use of fork", DeprecationWarning)  # merely importing NumPy starts threads
    gc.freeze()  # or each copy's first collection would write to every page
    with suppress(ConnectionError):
        _fork_episodes(socket.socket(fileno=connection.fileno()), program)
    os._exit(0)


if __name__ == "__main__":
    _main()
