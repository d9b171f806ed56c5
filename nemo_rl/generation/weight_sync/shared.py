"""Weights that a lone policy rank and its transformers engine share, so that a refit need not send them.

The two keep one set of tensors in the compute dtype. In float32, these are the DTensor worker's own parameters, and a
refit copies nothing. Otherwise a refit writes the weights into them once, on the device.

Training changes these tensors at any time, so they are shared only if the engine is idle while the policy trains.

In the local runtime, the worker takes over the engine's tensors. On Ray, both move into one buffer of shared memory.
The worker owns that buffer, so that a lost engine takes no weights with it, and its replacement maps the same buffer.
The two talk over a Unix socket:

1. At the first refit, the engine sends its `Layout`, and the worker answers with a handle to the buffer.
2. At every refit, the worker sends the names of the shared tensors that are now current, and then the model's buffers,
   which are small and are not shared.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain
from multiprocessing.connection import Client, Connection
from typing import TYPE_CHECKING, cast

import safetensors.torch
import torch
from torch import Tensor

from nemo_rl.base.worker_process import report_progress
from nemo_rl.generation.paged.model import follows
from nemo_rl.generation.protocol import Engine
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.generation.weight_sync.buckets import aligned
from nemo_rl.generation.weight_sync.ipc import IpcReceiver, allocate_shared, map_shared, synchronize
from nemo_rl.policy.worker import PolicyWorker

if TYPE_CHECKING:
    from nemo_rl.runtime.local import LocalGroup


@torch.no_grad()
def publish(worker: PolicyWorker, shared: Mapping[str, Tensor], with_base: bool) -> tuple[list[str], dict[str, Tensor]]:
    """Bring the shared tensors up to date. Returns their names, and the worker's tensors that are not among them."""
    names = []
    others = {}
    for name, tensor in worker.weights(with_base):
        if name not in shared or shared[name].shape != tensor.shape:  # the engine refuses a wrong name or shape
            others[name] = tensor
            continue
        if shared[name].data_ptr() != tensor.data_ptr():
            shared[name].copy_(tensor)
        names.append(name)
        report_progress()
    return names, others


class LocalSharing:
    """Shares the weights of a worker and an engine in the same process."""

    def __init__(self, model: "LocalGroup", engines: "LocalGroup") -> None:
        self._model = model
        self._engines = engines
        self._is_linked = False

    def send(self, engine_ranks: Sequence[int], with_base: bool) -> None:
        """Give the engine the model's present weights. Without `with_base`, only the LoRA factors have changed."""
        self._model.apply(self.refit, with_base)

    def refit(self, worker: PolicyWorker, with_base: bool) -> None:
        shared = self._engines.worker.shareable_weights()
        if not self._is_linked:
            worker.adopt_weights(shared)
            self._is_linked = True
        names, others = publish(worker, shared, with_base)
        self._engines.call("load_weights", {name: shared[name] for name in names} | others)


@dataclass(frozen=True)
class Layout:
    """Where some tensors lie in one buffer."""

    places: dict[str, tuple[int, torch.Size, torch.dtype]]  # each tensor's first byte, shape and dtype
    nbytes: int

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> "Layout":
        """Tensors that follow each other in memory do so in the layout too, which keeps joined weights joined."""
        places = {}
        end = 0
        previous = None
        for name in _names_by_storage(tensors):
            tensor = tensors[name]
            is_joined = previous is not None and previous.dtype == tensor.dtype and follows(tensor, previous)
            start = end if is_joined else aligned(end)
            places[name] = (start, tensor.shape, tensor.dtype)
            end = start + tensor.nbytes
            previous = tensor
        return cls(places, aligned(end))

    def views(self, buffer: Tensor) -> dict[str, Tensor]:
        """The tensors, as views of a uint8 buffer."""
        return {
            name: buffer[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, (start, shape, dtype) in self.places.items()
        }


def _names_by_storage(tensors: Mapping[str, Tensor]) -> list[str]:
    """The names, with those of one storage together and in its order. Every engine of a model gives the same list."""
    by_storage: dict[int, list[str]] = {}
    for name in sorted(tensors, key=lambda name: tensors[name].storage_offset()):
        by_storage.setdefault(tensors[name].untyped_storage().data_ptr(), []).append(name)
    return list(chain.from_iterable(sorted(by_storage.values())))


class SharingSender:
    """The worker's end on Ray. It never raises for a lost engine, because the driver notices that itself."""

    def __init__(self, worker: PolicyWorker) -> None:
        self._worker = worker
        self._engine: Connection | None = None
        self._is_linked = False
        # These outlast an engine.
        self._layout: Layout | None = None
        self._shared: dict[str, Tensor] = {}
        self._send_handle: Callable[[Connection], None]
        self._open_files = ExitStack()

    def connect(self, address: str) -> None:
        """Connect to a new engine's socket."""
        self._engine = None
        self._is_linked = False
        with suppress(OSError):
            self._engine = Client(address, "AF_UNIX")

    def send(self, with_base: bool) -> bool:
        """Make one refit, and return whether the engine is still there."""
        if self._engine is None:
            return False
        try:
            if not self._is_linked:
                self._link(self._engine)
            names, others = publish(self._worker, self._shared, with_base)
            synchronize(self._worker.device)
            self._engine.send(names)
            self._engine.send_bytes(safetensors.torch.save({name: others[name].contiguous() for name in others}))
        except (EOFError, ConnectionError):
            return False
        return True

    def close(self) -> None:
        if self._engine:
            self._engine.close()

    def _link(self, engine: Connection) -> None:
        layout: Layout = engine.recv()
        if layout != self._layout:
            buffer, self._send_handle = allocate_shared(layout.nbytes, self._worker.device, self._open_files)
            self._layout = layout
            self._shared = layout.views(buffer)
        self._send_handle(engine)
        engine.recv()  # the engine has freed its own weights, so on a CPU, filling the buffer takes no more memory
        self._worker.adopt_weights(self._shared)
        if self._worker.device.type == "cuda":
            torch.cuda.empty_cache()
        self._is_linked = True


class SharingReceiver(IpcReceiver):
    """The engine's end on Ray."""

    _is_linked = False

    def receive(self, engine: Engine, with_base: bool) -> bool:
        """Take one refit, and return whether all of it came."""
        engine = cast(TransformersEngine, engine)
        sender = self._sender
        assert sender is not None
        try:
            if not self._is_linked:
                layout = Layout.of(engine.shareable_weights())
                sender.send(layout)
                engine.adopt_weights(layout.views(map_shared(sender)))
                sender.send(None)
                self._is_linked = True
            names = sender.recv()
            others = safetensors.torch.load(sender.recv_bytes())
        except (EOFError, ConnectionError):
            return False
        shared = engine.shareable_weights()
        engine.load_weights({name: shared[name] for name in names} | others)
        return True
