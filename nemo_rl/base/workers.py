"""How the driver calls a set of workers, wherever they run."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol


class WorkerGroup(Protocol):
    @property
    def size(self) -> int: ...

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call `method(*args)` on every worker. Results are in rank order."""

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        """Call `method(shares[rank], *args)` on every worker."""

    def stream(self, method: str, shares: Sequence[Any], *args: Any) -> Iterator[tuple[int, Any]]:
        """The same for a method that yields: each item as it comes, with its worker's rank."""


@dataclass(frozen=True)
class LocalGroup:
    """One worker in this process, for use without Ray."""

    worker: object
    size = 1

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self.worker, method)(*args)]

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        return self.call(method, shares[0], *args)

    def stream(self, method: str, shares: Sequence[Any], *args: Any) -> Iterator[tuple[int, Any]]:
        return ((0, item) for item in self.scatter(method, shares, *args)[0])
