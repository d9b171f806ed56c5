"""Moving the policy's weights to the generator. At most two buckets are under way, and none passes the driver."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import ray
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.distributed.group import ActorGroup
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.generation.config import Transport
from nemo_rl.nn import pretrained
from nemo_rl.policy.protocol import PolicyWorker

BUCKET_BYTES = 128 * 2**20
FIRST_ANSWER_SECONDS = 60

# Ray maps NumPy arrays without copying them, but pickles tensors; and NumPy has no bfloat16.
type Wire = dict[str, tuple[NDArray[Any], torch.dtype, torch.Size]]
type State = dict[str, Any]


class Refit:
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
        policy.gather({r: policy.submit(r, _begin, self._spec.stored_as, self._bucket_bytes) for r in ranks}, "refit")
        receiving: dict[int, Any] = {}
        while True:
            calls = [policy.submit(rank, _next, transport, own_gpu or rank == 0, num_returns=2) for rank in ranks]
            goes_on = policy.gather({rank: more for rank, (more, _) in enumerate(calls)}, "refit")[0]
            engines.gather(receiving, "refit")
            if not goes_on:
                return
            parcels = [calls[rank if own_gpu else 0][1] for rank in range(engines.size)]
            receiving = {rank: engines.submit(rank, _receive, transport, own) for rank, own in enumerate(parcels)}
            if transport != "object_store":  # which holds a copy, so that the policy can go on to the next bucket
                self._await_both({0: policy.submit(0, _broadcast)} if transport == "nccl" else {}, receiving)

    def _connect(self) -> None:
        policy, engines = self._policy, self._engines
        meeting = policy.seats[0].node.address, policy.hold_port(0), 1 + engines.size
        sender = policy.submit(0, _join_as_sender, meeting)
        joining = {r: engines.submit(r, _join, meeting, 1 + engines.team_of(r).start) for r in range(engines.size)}
        self._await_both({0: sender}, joining)
        self._connected = True

    def _await_both(self, sending: dict[int, Any], receiving: dict[int, Any]) -> None:
        """If either side fails the other waits for good, so the one that answers first is heard first."""
        sides = [(self._engines, receiving), (self._policy, sending)]
        calls = [*sending.values(), *receiving.values()]
        if sending and ray.wait(calls, timeout=FIRST_ANSWER_SECONDS)[0] == calls[:1]:
            sides.reverse()
        for group, own in sides:
            group.gather(own, "refit")


def buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor travels alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def _begin(worker: PolicyWorker, state: State, stored_as: Any, limit: int) -> None:
    weights = worker.weights()
    if stored_as is not None:
        if "skeleton" not in state:
            state["skeleton"] = pretrained.skeleton(stored_as)
        weights = pretrained.as_stored(state["skeleton"], weights)
    state["buckets"] = buckets(weights, limit)


def _next(worker: PolicyWorker, state: State, transport: Transport, is_sender: bool) -> tuple[bool, Any]:
    """Whether there was a next bucket, and what a receiver needs to get it."""
    state.pop("bucket", None)
    if transport == "ipc":
        torch.cuda.ipc_collect()  # frees the last one, which its reader has let go of
    bucket = next(state["buckets"], None)
    if bucket is None or not is_sender:
        return bucket is not None, None
    if transport == "object_store":
        return True, {name: (_bytes(tensor), tensor.dtype, tensor.shape) for name, tensor in bucket.items()}
    from nemo_rl.generation.vllm import transports

    # A copy, because a tensor may be a view, or the policy's own memory, which is about to be offloaded.
    state["bucket"] = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in bucket.items()}
    return True, (transports.ipc_handles if transport == "ipc" else transports.announcement)(state["bucket"])


def _bytes(tensor: Tensor) -> NDArray[Any]:
    # Not `numpy()`, which would pin the size of the tensor's storage for good, and so keep it from being offloaded.
    return np.from_dlpack(tensor.cpu().reshape(-1).view(torch.uint8))


def _receive(engine: Any, state: State, transport: Transport, parcel: Any) -> None:
    if transport != "object_store":
        engine.receive(parcel)
        return
    wire: Wire = parcel
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the arrays are read-only
        tensors = {name: torch.from_numpy(raw).view(dtype).view(shape) for name, (raw, dtype, shape) in wire.items()}
    engine.load_weights(tensors)


def _join_as_sender(worker: PolicyWorker, state: State, meeting: tuple[str, int, int]) -> None:
    from nemo_rl.generation.vllm import transports

    state["nccl"] = transports.Meeting(*meeting).join_as_sender()


def _join(engine: Any, state: State, meeting: tuple[str, int, int], first_rank: int) -> None:
    from nemo_rl.generation.vllm import transports

    engine.join_broadcast(transports.Meeting(*meeting), first_rank)


def _broadcast(worker: PolicyWorker, state: State) -> None:
    from nemo_rl.generation.vllm import transports

    transports.broadcast(state["nccl"], state["bucket"])
