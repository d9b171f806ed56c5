"""Reward processes: child processes that call reward functions, and can be killed when a function hangs.

`RewardProcess` runs on the driver's node, and `RemoteRewardProcess` on another (`env.on_other_nodes`). Run as a script,
this module is the child's side of both.
"""

import asyncio
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from nemo_rl.base.failure import CRASH, CRASHED, TIMED_OUT, Failure
from nemo_rl.base.seeding import seed_global_generators
from nemo_rl.envs.rewards.functions import Outcome, RewardFunction, load_reward
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call
from nemo_rl.runtime.children import ChildDied, ChildProcess, ChildTimedOut, init_child_process
from nemo_rl.runtime.user_code import IMPORT_SECONDS, SourceSnapshot, UserImporter, unpickled

REMOTE_EXTRA_SECONDS = 120  # added to a remote call's time limit, for starting the actor and reaching it
# How many hosts a call tries. Until Ray has noticed that a node is lost, it may get the next host too.
REMOTE_ATTEMPTS = 4


class RewardProcess:
    """A reward process on this node. It imports the user's code through `snapshot`."""

    def __init__(self, snapshot: SourceSnapshot) -> None:
        self._child = ChildProcess(__name__, snapshot.folder)

    @property
    def alive(self) -> bool:
        return self._child.alive

    def load(self, payloads: Mapping[str, bytes | str], columns: Sequence[str]) -> None:
        """Load the functions. Raises UserError if one cannot be imported, or cannot be called with the data's columns.

        `payloads` maps each entry of `env.reward` to its pickled function, or to the name to load it by.
        """
        failure = self._ask((payloads, columns), IMPORT_SECONDS)
        if isinstance(failure, Failure):
            raise UserError(f"Importing env.reward={','.join(payloads)} {failure.cause}.")

    def call(self, name: str, call: Call, timeout_seconds: float) -> list[Outcome] | Failure:
        """Call one function. After a time-out or a crash, the process is no longer alive."""
        return self._ask((name, call), timeout_seconds)

    def end(self) -> None:
        self._child.end()

    def _ask(self, message: Any, timeout_seconds: float) -> Any:
        try:
            return self._child.ask(message, timeout_seconds)
        except ChildTimedOut:
            return Failure(f"did not return within {timeout_seconds:g} s", TIMED_OUT)
        except ChildDied:
            return CRASH


class RemoteObject(Protocol):
    """A handle on an object on another node. `runtime/ray/` implements it with an actor."""

    def call(self, seconds: float, method: str, /, *args: Any) -> Any:
        """Call a method. Raises ConnectionError if the object is lost, or does not answer within `seconds`."""

    def end(self) -> None: ...


type Place = Callable[[Callable[[], object]], RemoteObject]  # runs a constructor on another node


class RemoteRewardProcess:
    """A `RewardProcess` on another node, with the same methods. It gets a copy of the driver's `snapshot`.

    If its node is lost, the process moves to another node, and the call is made again.
    """

    def __init__(self, place: Place, snapshot: SourceSnapshot) -> None:
        self._start_host = partial(place, partial(_RemoteHost, snapshot.files()))
        self._host = self._start_host()
        self._load_arguments: tuple[Any, ...] = ()  # of the `load` that a new host must repeat
        self.alive = True

    def load(self, payloads: Mapping[str, bytes | str], columns: Sequence[str]) -> None:
        failure = self._ask(IMPORT_SECONDS, "load", payloads, columns)
        if isinstance(failure, Failure):
            raise UserError(f"Importing env.reward={','.join(payloads)} on another node {failure.cause}.")
        self._load_arguments = (payloads, columns)

    def call(self, name: str, call: Call, timeout_seconds: float) -> list[Outcome] | Failure:
        return self._ask(timeout_seconds, "call", name, call, timeout_seconds)

    def end(self) -> None:
        self.alive = False
        self._host.end()

    def _ask(self, timeout_seconds: float, method: str, *args: Any) -> Any:
        for attempt in range(REMOTE_ATTEMPTS):
            try:
                if attempt:
                    self._move()
                return self._forward(timeout_seconds, method, *args)
            except ConnectionError:
                if not self.alive:  # the rewards are closing
                    break
        self.end()
        return Failure("lost its process or its node", CRASHED)

    def _move(self) -> None:
        self._host.end()
        self._host = self._start_host()
        if self._load_arguments:
            self._forward(IMPORT_SECONDS, "load", *self._load_arguments)

    def _forward(self, timeout_seconds: float, method: str, *args: Any) -> Any:
        answer, is_alive = self._host.call(timeout_seconds + REMOTE_EXTRA_SECONDS, "forward", method, *args)
        if not is_alive:
            self.end()
        if isinstance(answer, UserError):
            raise answer
        return answer


class _RemoteHost:
    """Holds a `RewardProcess` on the other node. That process dies with the process of this object."""

    def __init__(self, snapshot_files: Mapping[str, bytes]) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="nemo_rl_rewards_")
        self._process = RewardProcess(SourceSnapshot.from_files(self._folder.name, snapshot_files))

    def forward(self, method: str, *args: Any) -> tuple[Any, bool]:
        """Call a method of the `RewardProcess`. Return its result or UserError, and whether the process is alive."""
        try:
            answer = getattr(self._process, method)(*args)
        except UserError as error:
            answer = error
        return answer, self._process.alive


def _main() -> None:
    """Answer one `RewardProcess.load`, and then each `RewardProcess.call`."""
    parent = init_child_process()
    importer = UserImporter(SourceSnapshot(parent.arguments[0]))
    importer.install()
    with asyncio.Runner() as event_loop, suppress(EOFError, ConnectionError):
        payloads, columns = parent.receive()
        functions = {}
        try:
            for name, payload in payloads.items():
                function = (
                    load_reward(payload, importer) if isinstance(payload, str) else unpickled("env.reward", payload)[0]
                )
                functions[name] = RewardFunction(name, function, columns, event_loop)
        except UserError as error:
            parent.send(error)
            return
        parent.send(None)

        while True:
            name, call = parent.receive()
            seed_global_generators(call.seed)
            try:
                parent.send(functions[name](call))
            except UserError as error:
                parent.send(error)


if __name__ == "__main__":
    _main()
