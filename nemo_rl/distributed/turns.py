"""Handing weights, and GPUs that they share, between policy and generator; and replacing a lost generator."""

from collections.abc import Callable

from nemo_rl.distributed.group import ActorGroup
from nemo_rl.distributed.refit import Refit
from nemo_rl.errors import UserError, WorkerLost
from nemo_rl.generation.backends import EngineSpec


class Turns:
    """Either group may be empty."""

    def __init__(
        self,
        policy: ActorGroup,
        engines: ActorGroup,
        spec: EngineSpec | None,
        max_restarts: int,
        report: Callable[[str], None],
    ) -> None:
        self._policy, self._engines, self._max_restarts, self._report = policy, engines, max_restarts, report
        self._shared = bool(spec and spec.takes_turns and policy.size)
        self._refit = Refit(policy, engines, spec) if spec and policy.size else None
        self._version: int | None = None  # of the weights that the generator is ready to sample from
        self._restarts, self._over_nccl = 0, bool(spec and spec.transport == "nccl")

    def start(self) -> None:
        """vLLM measures the free memory as it starts, so nothing else may be starting on its GPU."""
        engines = self._engines.build()
        if self._shared:
            self._engines.await_built(engines)
            self._engines.call("sleep")
        self._policy.await_built(self._policy.build())
        self._engines.await_built(engines)

    def refit(self, version: int) -> None:
        if version != self._version:
            self._surviving(lambda: self._to_generator(version))

    def reclaim(self) -> None:
        if self._shared and self._version is not None:
            self._surviving(lambda: self._engines.call("sleep"))
            self._policy.call("onload")
            self._version = None

    def recover(self, lost: WorkerLost) -> None:
        """For a replica that was lost while it generated, when the policy's weights are still those that it had."""
        version = self._version or 0
        self._surviving(lambda: self._to_generator(version), lost)

    def _to_generator(self, version: int) -> None:
        if self._refit is None:
            return
        if self._shared:
            self._policy.call("offload", True)
        self._engines.call("start_refit")
        self._refit.send()
        if self._shared:
            self._policy.call("offload", False)
        self._engines.call("finish_refit", version)
        self._version = version

    def _surviving(self, action: Callable[[], object], lost: WorkerLost | None = None) -> None:
        while True:
            if lost:
                self._replace(lost)
            try:
                action()
                return
            except WorkerLost as error:
                lost = error

    def _replace(self, lost: WorkerLost) -> None:
        """All replicas, which takes no longer than one: the others may be stalled too, or halfway through a refit.

        A loss that this cannot mend is raised, for the run to start all workers again.
        """
        # NCCL has no deadline, so the policy may be waiting for the lost rank for good.
        if lost.role != self._engines.role.name or self._over_nccl or not self._engines.nodes_are_alive():
            raise lost
        if self._restarts == self._max_restarts:
            raise UserError(f"{lost} No restart is left of cluster.max_restarts={self._max_restarts}.") from lost
        self._restarts += 1
        self._report(f"{lost} Replacing the generator ({self._restarts} of {self._max_restarts}).")
        if self._shared:
            self._policy.call("offload", False)
        self._engines.replace()
        if self._shared:
            self._engines.call("sleep")
