"""What the driver needs of a runtime: starting groups of workers, and calling them.

A *worker* is a plain Python object: one rank of a model, or one rank of a generation engine. The *driver* is the
process that runs the training loop. `local.py` implements these protocols in the driver itself, and `ray/` with actors.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from nemo_rl.runtime.layout import ClusterLayout

if TYPE_CHECKING:
    from nemo_rl.generation.backends import EngineSpec


class WorkerFactory(Protocol):
    """How to build a group's workers. `WorkerSpec` and `EngineSpec` are such factories."""

    @property
    def make(self) -> Callable[[], object]:
        """Builds one worker, in the process where it will run. It must be picklable."""

    @property
    def memory_advice(self) -> str:
        """What to tell the user if a worker runs out of memory."""


class WorkerGroup(Protocol):
    """The ranks of one model, or of one model's engines.

    A call waits for its workers, and returns their results in rank order. It raises what a worker raised,
    `OutOfMemory` if a worker could not allocate, or `WorkerLost` if a worker died or stalled.
    """

    @property
    def size(self) -> int:
        """The number of workers."""

    def build(self) -> None:
        """Begin to build the workers of a group that was started with `build=False`."""

    def wait_until_built(self) -> None:
        """Wait until every worker is built. If one fails, close the group and raise that worker's error."""

    def call(self, method: str, *args: Any) -> list[Any]:
        """Call `method(*args)` on every worker."""

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        """Call `method(shares[rank], *args)` on every worker."""

    def call_ranks(self, ranks: Sequence[int], method: str, *args: Any) -> list[Any]:
        """Call `method(*args)` on some workers. Other threads may call other workers meanwhile."""

    def call_aside(self, method: str, *args: Any) -> list[Any]:
        """Call `method(*args)` on every worker without blocking its other calls, for example to wait for a save."""

    def apply(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        """Call `function(worker, *args)` on every worker, in the worker's process."""

    def close(self) -> None:
        """End the workers and free their memory. Closing twice is harmless."""


class Runtime(Protocol):
    """Starts groups of workers on the hardware that `start.open_runtime` has reserved.

    Starting returns at once: `WorkerGroup.wait_until_built` waits, and raises any error. A group that fails to start
    leaves the runtime usable.
    """

    layout: ClusterLayout

    def start_model(self, name: str, spec: WorkerFactory, build: bool = True) -> WorkerGroup:
        """Start one worker of a model beside each of the policy's ranks.

        Args:
            name: Any name for the model. Messages, process names and `WorkerLost.role` use it.
            spec: How to build a worker.
            build: If false, only launch the processes. They touch no GPU until `WorkerGroup.build` is called.
        """

    def start_engines(self, name: str, spec: "EngineSpec") -> WorkerGroup:
        """Start engines for the model `name`, on the generator's ranks. Their `WorkerLost.role` is "generator"."""

    def check_shared_folder(self, folder: Path, group: WorkerGroup) -> None:
        """On a cluster, raise `UserError` unless every worker of `group` sees the driver's `folder`."""
