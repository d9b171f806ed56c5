"""The steps of handing weights and shared GPUs between policy and generator, and of replacing a lost replica."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.errors import UserError, WorkerLost
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.generation.weight_sync import ends
from nemo_rl.generation.weight_sync.broadcast import Route
from nemo_rl.generation.weight_sync.stream import StreamSpec
from nemo_rl.runtime.ray.group import ActorGroup, gather_together


@dataclass
class WeightSync:
    """The session decides when each step is taken. The weights move in one call of each actor, and not through it."""

    _policy: ActorGroup  # which is empty in an evaluation
    _engines: ActorGroup
    _spec: EngineSpec
    _max_restarts: int
    _report: Callable[[str], None]
    _bucket_bytes: int | None = None
    restarts: int = 0  # since the last checkpoint
    _version: int = 0
    _connected: Sequence[int] = ()  # the engines that the policy sends to
    _is_entangled: bool = False  # whether engines wait for each other in a broadcast
    _emptied: set[int] = field(default_factory=set)  # the engines that have lost their requests

    @property
    def shares_gpus(self) -> bool:
        return self._spec.shares_gpus and self._policy.size > 0

    def to_generator(self, version: int) -> Collection[int]:
        """Send the policy's weights under this version, and give the generator the shared GPUs.

        Returns the engines that have lost their requests, as one had to be replaced.
        """
        self._version, self._emptied = version, set()
        self._surviving(lambda: self._send(range(self._engines.size)))
        return self._emptied

    def to_policy(self) -> None:
        """Give the shared GPUs back to the policy. The generator loses its weights."""
        self._surviving(lambda: self._engines.call("sleep"))
        self._policy.call("onload")

    def recover(self, lost: WorkerLost) -> Collection[int]:
        """Replace a replica that was lost while it generated, and return the engines that have lost their requests.

        If the policy has moved on, a refit must follow.
        """
        self._emptied = set()
        self._surviving(lambda: self._send(sorted(self._emptied)), lost)
        return self._emptied

    def _send(self, ranks: Sequence[int]) -> None:
        policy, engines = self._policy, self._engines
        if not policy.size:
            return
        if self.shares_gpus:
            policy.call("offload", True)
        with_base = any(engines.call_ranks(ranks, "start_refit"))  # or else an adapter travels alone
        self._is_entangled = self._spec.transport != "ipc"
        if list(ranks) != self._connected:
            self._connect(ranks)
        sending = {rank: policy.submit(rank, ends.send, with_base) for rank in range(policy.size)}
        receiving = {rank: engines.submit(rank, ends.receive, with_base) for rank in ranks}
        sent, received = gather_together({policy: sending, engines: receiving}, "refit")
        if not all(sent + received):
            raise WorkerLost("The connection between the policy and the generator broke.", "generator", ranks[0])
        self._is_entangled = False
        if self.shares_gpus:
            policy.call("offload", False)
        engines.call_ranks(ranks, "finish_refit", self._version)

    def _connect(self, ranks: Sequence[int]) -> None:
        policy, engines = self._policy, self._engines
        self._connected = ()
        to: list[Any] = [[] for _ in range(policy.size)]
        if self._spec.transport == "ipc":
            addresses = engines.gather({rank: engines.submit(rank, ends.listen) for rank in ranks}, "refit")
            for rank, address in zip(ranks, addresses, strict=True):
                to[self._partner(rank)].append(address)
            receivers = {rank: engines.submit(rank, ends.accept) for rank in ranks}
        else:
            to = [Route(policy.rendezvous(0), self._spec.transport, len(ranks))] * policy.size
            receivers = {rank: engines.submit(rank, ends.join_as_receiver, to[0], n) for n, rank in enumerate(ranks)}
        spec = StreamSpec(self._spec.stored_as, self._bucket_bytes)
        senders = {rank: policy.submit(rank, ends.join_as_sender, spec, own) for rank, own in enumerate(to)}
        gather_together({policy: senders, engines: receivers}, "refit")
        self._connected = list(ranks)

    def _partner(self, engine: int) -> int:
        """The policy's rank on that engine's GPU. Without GPUs, those of a node share its engines out."""
        node = self._engines.placements[engine].node
        policy, engines = (group.ranks_by_node[node.index] for group in (self._policy, self._engines))
        return policy[engines.index(engine) % len(policy)]

    def _surviving(self, action: Callable[[], object], lost: WorkerLost | None = None) -> None:
        while True:
            try:
                if lost:
                    self._replace(lost)
            except WorkerLost as error:  # another replica, found as all are put to sleep
                if error is lost or error.role != "generator":
                    raise
                lost = error
                continue
            try:
                action()
                return
            except WorkerLost as error:
                lost = error

    def _replace(self, lost: WorkerLost) -> None:
        """A loss that this cannot mend is raised, for the run to start all workers again."""
        engines, everyone = self._engines, range(self._engines.size)
        # In a broadcast over NCCL, the policy goes on waiting for a rank that is gone.
        is_stuck = self._is_entangled and (self._spec.transport == "nccl" or not self._connected)
        if lost.role != "generator" or is_stuck or not engines.nodes_are_alive():
            raise lost
        if self.restarts == self._max_restarts:
            raise UserError(f"{lost} No restart is left of cluster.max_restarts={self._max_restarts}.") from lost
        self.restarts += 1
        ranks = everyone if self._is_entangled else engines.peers_of(lost.rank)
        what = "the generator" if len(ranks) == engines.size else "its replica"
        self._report(f"{lost} Replacing {what} ({self.restarts} of {self._max_restarts}).")
        self._connected, self._is_entangled = (), False
        # The policy's weights need the room on shared GPUs, so there every replica must sleep.
        self._emptied.update(everyone if self.shares_gpus else ranks)
        if self.shares_gpus:
            self._policy.call("offload", False)
        engines.replace(ranks)
        if self.shares_gpus:
            engines.call("sleep")
