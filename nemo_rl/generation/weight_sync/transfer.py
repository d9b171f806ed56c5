"""Moving the weights of one refit from a model's workers into its engines. `sync.WeightSync` decides when.

A *refit* is one update of the generation engines' weights, and goes in *buckets* of tensors (see `buckets.py`).

In the local runtime, each bucket goes straight from the worker to the engine. On Ray, the ranks send to the engines
over a transport (`ipc.py`, `broadcast.py` or `shared.py`). The driver then only calls each actor once and waits, so no
weights pass through the driver.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch

from nemo_rl.errors import WorkerLost
from nemo_rl.generation.protocol import Engine
from nemo_rl.generation.weight_sync.broadcast import LaneReceiver, LaneSender, Route
from nemo_rl.generation.weight_sync.buckets import BucketStream, StreamSpec
from nemo_rl.generation.weight_sync.ipc import IpcReceiver, IpcSender
from nemo_rl.generation.weight_sync.shared import SharingReceiver, SharingSender
from nemo_rl.policy.worker import PolicyWorker

if TYPE_CHECKING:
    from nemo_rl.runtime.local import LocalGroup
    from nemo_rl.runtime.ray.group import ActorGroup

# What a Ray actor keeps between calls. The entry "endpoint" is the actor's sender or receiver. The entry
# "sharing" keeps a `SharingSender` from one engine to the next.
type ActorState = dict[str, Any]


class DirectTransfer:
    """Hands buckets from a worker to an engine in the same process."""

    def __init__(self, model: "LocalGroup", engines: "LocalGroup", stream_spec: StreamSpec) -> None:
        self._model = model
        self._engines = engines
        self._stream_spec = stream_spec

    def send(self, engine_ranks: Sequence[int], with_base: bool) -> None:
        """Load the model's weights into the engine. Without `with_base`, load only the LoRA factors."""
        self._model.apply(self.refit, with_base)

    @torch.no_grad()
    def refit(self, worker: PolicyWorker, with_base: bool) -> None:
        """The work of `send`: read each bucket from `worker`, and load it into the engine."""
        stream = BucketStream(worker, self._stream_spec)
        for bucket in stream.buckets(stream.all_weights(with_base)):
            if self._engines.worker.keeps_tensors:
                # These tensors may be the worker's parameters, which the next step changes and an offload empties.
                bucket = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in bucket.items()}
            self._engines.call("load_weights", bucket)


class ActorTransfer:
    """Connects a model's actors to its engines' actors, and has them send and receive."""

    def __init__(self, model: "ActorGroup", engines: "ActorGroup", stream_spec: StreamSpec, transport: str) -> None:
        self._model = model
        self._engines = engines
        self._stream_spec = stream_spec
        self._transport = transport
        self._connected_engines: list[int] = []
        # Whether a broadcast has begun and not finished, so that all engines may be waiting for a lost one.
        self.is_in_broadcast = False

    @property
    def blocks_model(self) -> bool:
        """Whether the model's ranks go on waiting for an engine that was lost in the last `send`.

        They do in a broadcast over NCCL, and while the process groups of any broadcast are being formed.
        """
        return self.is_in_broadcast and (self._transport == "nccl" or not self._connected_engines)

    def send(self, engine_ranks: Sequence[int], with_base: bool) -> None:
        """Load the model's weights into these engines. Without `with_base`, load only the LoRA factors."""
        model = self._model
        engines = self._engines
        self.is_in_broadcast = self._transport in ("nccl", "gloo")
        if list(engine_ranks) != self._connected_engines:
            self._connect(engine_ranks)
        sending = {rank: model.submit(rank, send, with_base) for rank in range(model.size)}
        receiving = {rank: engines.submit(rank, receive, with_base) for rank in engine_ranks}
        sent, received = model.gather_together({model: sending, engines: receiving}, "refit")
        if not all(sent + received):
            message = f"The connection between the {model.role.name} and the generator broke."
            raise WorkerLost(message, "generator", engine_ranks[0])
        self.is_in_broadcast = False

    def disconnect(self) -> None:
        """Have the next `send` connect anew, because engines are being replaced."""
        self._connected_engines = []
        self.is_in_broadcast = False

    def _connect(self, engine_ranks: Sequence[int]) -> None:
        model = self._model
        engines = self._engines
        self._connected_engines = []
        destinations: Sequence[Route | list[str]]  # where each rank of the model sends to
        if self._transport in ("ipc", "shared"):
            destinations = self._listen_for_ipc(engine_ranks)
            receivers = {rank: engines.submit(rank, accept) for rank in engine_ranks}
        else:
            route = Route(model.rendezvous(0), self._transport, len(engine_ranks))
            destinations = [route] * model.size
            receivers = {
                rank: engines.submit(rank, join_as_receiver, route, index) for index, rank in enumerate(engine_ranks)
            }
        senders = {
            rank: model.submit(rank, join_as_sender, self._stream_spec, destination, self._transport == "shared")
            for rank, destination in enumerate(destinations)
        }
        model.gather_together({model: senders, engines: receivers}, "refit")
        self._connected_engines = list(engine_ranks)

    def _listen_for_ipc(self, engine_ranks: Sequence[int]) -> list[list[str]]:
        """Have each engine open a socket. Returns, for each rank of the model, the addresses that it sends to."""
        engines = self._engines
        addresses = engines.gather(
            {rank: engines.submit(rank, listen, self._transport) for rank in engine_ranks}, "refit"
        )
        addresses_by_sender: list[list[str]] = [[] for _ in range(self._model.size)]
        for rank, address in zip(engine_ranks, addresses, strict=True):
            addresses_by_sender[self._sender_for(rank)].append(address)
        return addresses_by_sender

    def _sender_for(self, engine_rank: int) -> int:
        """The model's rank on this engine's GPU. On CPUs, a node's engines go round-robin to the node's ranks."""
        node_index = self._engines.placements[engine_rank].node.index
        model_ranks = self._model.ranks_on(node_index)
        position_on_node = self._engines.ranks_on(node_index).index(engine_rank)
        return model_ranks[position_on_node % len(model_ranks)]


# The functions below run in the actors, through `ActorGroup.submit`.


def listen(engine: Engine, state: ActorState, transport: str) -> str:
    """Open an engine's socket for the transport `ipc` or `shared`, and return its address."""
    _close_endpoint(state)
    state["endpoint"] = SharingReceiver() if transport == "shared" else IpcReceiver()
    return state["endpoint"].address


def accept(engine: Engine, state: ActorState) -> None:
    """Wait until a rank of the model has connected to the socket that `listen` opened."""
    state["endpoint"].accept()


def join_as_receiver(engine: Engine, state: ActorState, route: Route, engine_index: int) -> None:
    """Join the process groups of a broadcast."""
    _close_endpoint(state)
    state["endpoint"] = LaneReceiver(route, engine_index)


def join_as_sender(
    worker: PolicyWorker,
    state: ActorState,
    stream_spec: StreamSpec,
    destination: Route | Sequence[str],
    shares: bool = False,
) -> None:
    """Connect a rank of the model to the route of a broadcast, or to the sockets of some engines.

    With `shares`, there is one engine, and the rank shares its weights with it.
    """
    _close_endpoint(state)
    stream = BucketStream(worker, stream_spec)
    if isinstance(destination, Route):
        state["endpoint"] = LaneSender(stream, destination)
    elif shares:
        state["endpoint"] = state.setdefault("sharing", SharingSender(worker))
        state["endpoint"].connect(*destination)
    else:
        state["endpoint"] = IpcSender(stream, destination)


def send(worker: PolicyWorker, state: ActorState, with_base: bool = True) -> bool:
    """Send this rank's part of a refit. Returns False if an engine went away."""
    with _disconnecting_on_error(state):
        return state["endpoint"].send(with_base)


def receive(engine: Engine, state: ActorState, with_base: bool = True) -> bool:
    """Load a refit into this engine. Returns False if a sender went away."""
    with _disconnecting_on_error(state):
        return state["endpoint"].receive(engine, with_base)


@contextmanager
def _disconnecting_on_error(state: ActorState) -> Iterator[None]:
    """Close the actor's sender or receiver if the block raises.

    Otherwise the other end would go on waiting, and the policy could not save its last step.
    """
    try:
        yield
    except Exception:
        _close_endpoint(state)
        raise


def _close_endpoint(state: ActorState) -> None:
    if "endpoint" in state:
        state.pop("endpoint").close()
