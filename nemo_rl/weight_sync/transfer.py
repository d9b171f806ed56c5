"""Moving the policy's weights to the generator. At most two buckets are under way, and none passes the driver."""

from typing import Any

from nemo_rl.distributed.group import ActorGroup
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.weight_sync import transports
from nemo_rl.weight_sync.buckets import BUCKET_BYTES

FIRST_ANSWER_SECONDS = 60


class Transfer:
    def __init__(
        self, policy: ActorGroup, engines: ActorGroup, spec: EngineSpec, bucket_bytes: int = BUCKET_BYTES
    ) -> None:
        self._policy, self._engines, self._spec, self._bucket_bytes = policy, engines, spec, bucket_bytes
        self._connected = False

    def send(self) -> None:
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
