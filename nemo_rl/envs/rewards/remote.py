"""A reward process on another node. It gets the users' code as the driver's own process has read it."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from nemo_rl.envs.rewards.process import CRASHED, IMPORT_SECONDS, RewardProcess
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call, Failure, Outcome

TRAVEL_SECONDS = 120  # besides a call's own time, for starting the object and reaching it


class Remote(Protocol):
    def call(self, seconds: float, method: str, *args: Any) -> Any: ...

    def end(self) -> None: ...


type Place = Callable[[Callable[[], object]], Remote]  # makes an object on another node


class RemoteRewardProcess:
    """As `RewardProcess`."""

    def __init__(self, place: Place, sources: str) -> None:
        files = {path.name: path.read_bytes() for path in Path(sources).glob("*.source")}
        self._keeper, self.alive = place(partial(_Keeper, files)), True

    def load(self, names: Mapping[str, bytes | None], columns: Sequence[str]) -> None:
        if isinstance(failure := self._ask(IMPORT_SECONDS, "load", names, columns), Failure):
            raise UserError(f"Importing env.reward={','.join(names)} on another node {failure.cause}.")

    def call(self, name: str, call: Call, seconds: float) -> list[Outcome] | Failure:
        return self._ask(seconds, "call", name, call, seconds)

    def end(self) -> None:
        self.alive = False
        self._keeper.end()

    def _ask(self, seconds: float, method: str, *args: Any) -> Any:
        try:
            answer, is_alive = self._keeper.call(seconds + TRAVEL_SECONDS, "ask", method, *args)
        except ConnectionError:
            answer, is_alive = Failure("lost its process or its node", CRASHED), False
        if not is_alive:
            self.end()
        if isinstance(answer, UserError):
            raise answer
        return answer


class _Keeper:
    """On that node. The process dies with it."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self._sources = tempfile.TemporaryDirectory(prefix="nemo_rl_rewards_")
        for name, content in files.items():
            Path(self._sources.name, name).write_bytes(content)
        self._process = RewardProcess(self._sources.name)

    def ask(self, method: str, *args: Any) -> tuple[Any, bool]:
        try:
            return getattr(self._process, method)(*args), self._process.alive
        except UserError as error:
            return error, self._process.alive
