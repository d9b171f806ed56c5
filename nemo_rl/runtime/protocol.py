"""How the driver calls a set of workers, wherever they run."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class WorkerGroup(Protocol):
    @property
    def size(self) -> int: ...

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call `method(*args)` on every worker. Results are in rank order."""

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        """Call `method(shares[rank], *args)` on every worker."""

    def call_ranks(self, ranks: Sequence[int], method: str, *args: Any) -> list[Any]:
        """Call `method(*args)` on some workers. Other threads may call others meanwhile."""

    def call_aside(self, method: str) -> list[Any]:
        """Call `method()` on every worker, in another thread there, so that other calls go on meanwhile."""


@dataclass(frozen=True)
class LocalGroup:
    """One worker in this process, for use without Ray."""

    worker: object
    size = 1

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.worker, method)(*args)]

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        return self.call(method, shares[0], *args)

    def call_ranks(self, ranks: Sequence[int], method: str, *args: Any) -> list[Any]:
        return self.call(method, *args)

    def call_aside(self, method: str) -> list[Any]:
        return self.call(method)
