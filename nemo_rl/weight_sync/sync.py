"""The steps of handing weights and shared GPUs between policy and generator, and of replacing a lost generator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from nemo_rl.distributed.group import ActorGroup
from nemo_rl.errors import UserError, WorkerLost
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.weight_sync import transports
from nemo_rl.weight_sync.buckets import BUCKET_BYTES

FIRST_ANSWER_SECONDS = 60


@dataclass
class WeightSync:
    """The session decides when each step is taken. At most two buckets are under way, and none passes the driver."""

    _policy: ActorGroup  # which is empty in an evaluation
    _engines: ActorGroup
    _spec: EngineSpec
    _max_restarts: int
    _report: Callable[[str], None]
    _bucket_bytes: int = BUCKET_BYTES
    _version: int = 0
    _restarts: int = 0
    _connected: bool = False

    @property
    def shares_gpus(self) -> bool:
        return self._spec.shares_gpus and self._policy.size > 0

    def to_generator(self, version: int) -> bool:
        """Send the policy's weights under this version, and give the generator the shared GPUs.

        Returns whether it had to be replaced, and so has lost its requests.
        """
        self._version, restarts = version, self._restarts
        self._surviving(self._send)
        return self._restarts > restarts

    def to_policy(self) -> None:
        """Give the shared GPUs back to the policy. The generator loses its weights."""
        self._surviving(lambda: self._engines.call("sleep"))
        self._policy.call("onload")

    def recover(self, lost: WorkerLost) -> None:
        """Replace a generator that was lost while it generated. If the policy has moved on, a refit must follow."""
        self._surviving(self._send, lost)

    def _send(self) -> None:
        if not self._policy.size:
            return
        if self.shares_gpus:
            self._policy.call("offload", True)
        self._engines.call("start_refit")
        self._send_buckets()
        if self.shares_gpus:
            self._policy.call("offload", False)
        self._engines.call("finish_refit", self._version)

    def _send_buckets(self) -> None:
        """Every rank takes part in gathering a tensor. Over IPC each serves its own GPU; otherwise the first sends."""
        policy, engines, transport = self._policy, self._engines, self._spec.transport
        ranks, own_gpu = range(policy.size), transport == "ipc"
        if transport == "nccl" and not self._connected:
            self._connect()
        settings = self._spec.stored_as, self._bucket_bytes
        policy.gather({rank: policy.submit(rank, transports.begin, *settings) for rank in ranks}, "refit")
        receiving: dict[int, Any] = {}
        while True:
            calls = [
                policy.submit(r, transports.next_bucket, transport, own_gpu or r == 0, num_returns=2) for r in ranks
            ]
            goes_on = policy.gather({rank: more for rank, (more, _) in enumerate(calls)}, "refit")[0]
            engines.gather(receiving, "refit")
            if not goes_on:
                return
            messages = [calls[rank if own_gpu else 0][1] for rank in range(engines.size)]
            receiving = {r: engines.submit(r, transports.receive, transport, own) for r, own in enumerate(messages)}
            if transport != "object_store":  # which holds a copy, so that the policy can go on to the next bucket
                sending = {0: policy.submit(0, transports.broadcast)} if transport == "nccl" else {}
                self._await_both(sending, receiving)

    def _connect(self) -> None:
        policy, engines = self._policy, self._engines
        rendezvous = policy.placements[0].node.address, policy.hold_port(0), 1 + engines.size
        sender = policy.submit(0, transports.join_as_sender, rendezvous)
        joining = {
            r: engines.submit(r, transports.join_as_receiver, rendezvous, 1 + engines.peers_of(r).start)
            for r in range(engines.size)
        }
        self._await_both({0: sender}, joining)
        self._connected = True

    def _await_both(self, sending: dict[int, Any], receiving: dict[int, Any]) -> None:
        """If either side fails the other waits for good, so the one that answers first is heard first."""
        sides = [(self._engines, receiving), (self._policy, sending)]
        if sending and self._policy.answers_first(sending[0], list(receiving.values()), FIRST_ANSWER_SECONDS):
            sides.reverse()
        for group, own in sides:
            group.gather(own, "refit")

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
        if lost.role != "generator" or self._spec.transport == "nccl" or not self._engines.nodes_are_alive():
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
