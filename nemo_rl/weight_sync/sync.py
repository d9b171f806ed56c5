"""The steps of handing weights and shared GPUs between policy and generator, and of replacing a lost generator."""

from collections.abc import Callable

from nemo_rl.distributed.group import ActorGroup
from nemo_rl.errors import UserError, WorkerLost
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.weight_sync.transfer import Transfer


class WeightSync:
    """The session decides when each step is taken. Either group may be empty."""

    def __init__(
        self,
        policy: ActorGroup,
        engines: ActorGroup,
        spec: EngineSpec | None,
        max_restarts: int,
        report: Callable[[str], None],
    ) -> None:
        self._policy, self._engines, self._max_restarts, self._report = policy, engines, max_restarts, report
        self.shares_gpus = bool(spec and spec.shares_gpus and policy.size)
        self._transfer = Transfer(policy, engines, spec) if spec and policy.size else None
        self._version = self._restarts = 0
        self._over_nccl = bool(spec and spec.transport == "nccl")

    def to_generator(self, version: int) -> None:
        """Send the policy's weights under this version, and give the generator the shared GPUs."""
        self._version = version
        self._surviving(self._send)

    def to_policy(self) -> None:
        """Give the shared GPUs back to the policy. The generator loses its weights."""
        self._surviving(lambda: self._engines.call("sleep"))
        self._policy.call("onload")

    def recover(self, lost: WorkerLost) -> None:
        """Replace a generator that was lost while it generated. The policy still has the weights that it had."""
        self._surviving(self._send, lost)

    def _send(self) -> None:
        if self._transfer is None:
            return
        if self.shares_gpus:
            self._policy.call("offload", True)
        self._engines.call("start_refit")
        self._transfer.send()
        if self.shares_gpus:
            self._policy.call("offload", False)
        self._engines.call("finish_refit", self._version)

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
        if self.shares_gpus:
            self._policy.call("offload", False)
        self._engines.replace()
        if self.shares_gpus:
            self._engines.call("sleep")
