"""The transport `ipc`: a policy rank packs each bucket into memory that an engine on its GPU, or its node, maps.

Two buffers take turns, so that one is packed while the other is loaded. A local socket says which, and when.
"""

import mmap
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import IO, Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_rl.base import progress
from nemo_rl.generation.protocol import Engine
from nemo_rl.generation.weight_sync.buckets import BucketStream, contents_of, pack, size_of, unpack

SLOTS = 2
_DEVICE_ARGUMENT = 6  # of `rebuild_cuda_tensor`. The two processes number their GPUs differently


class IpcSender:
    def __init__(self, stream: BucketStream, addresses: Sequence[str]) -> None:
        """`addresses` are those of the engines that this rank serves."""
        self._stream, self._engines, self._count = stream, list[Connection](), len(addresses)
        self._slots: dict[int, Tensor] = {}
        for address in addresses:
            with suppress(OSError):  # here and below, the driver sees a lost engine for itself
                self._engines.append(Client(address, "AF_UNIX"))

    def send(self, with_base: bool) -> bool:
        """Returns whether all has gone out. If an engine is lost, the others are served, and the gathers go on."""
        device, sent = self._stream.worker.device, 0
        for bucket in self._stream.buckets(self._stream.all_weights(with_base)):
            if not self._engines:
                continue
            if sent >= SLOTS:
                self._tell(Connection.recv)
            contents, slot, sent = contents_of(bucket), sent % SLOTS, sent + 1
            with ExitStack() as stack:
                share = None
                if slot not in self._slots or len(self._slots[slot]) < size_of(contents):
                    self._slots[slot], share = _shared(max(size_of(contents), self._stream.bucket_bytes), device, stack)
                pack(bucket, self._slots[slot])
                _synchronize(device)
                self._tell(Connection.send, (slot, contents, share is not None))
                if share:
                    self._tell(share)
        for _ in range(min(sent, SLOTS)):
            self._tell(Connection.recv)
        self._tell(Connection.send, None)
        if device.type == "cuda":  # a host keeps its buffers, as new pages cost more than the copy
            self._tell(Connection.recv)
            self._slots.clear()
            torch.cuda.ipc_collect()
        return len(self._engines) == self._count

    def close(self) -> None:
        for connection in self._engines:
            connection.close()

    def _tell(self, action: Callable[..., object], *arguments: Any) -> None:
        for connection in list(self._engines):
            try:
                action(connection, *arguments)
            except (EOFError, OSError):
                self._engines.remove(connection)


class IpcReceiver:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()  # which only this user can enter
        self.address = os.path.join(self._folder.name, "refit")
        self._listener = Listener(self.address, "AF_UNIX")
        self._policy: Connection | None = None
        self._slots: dict[int, Tensor] = {}

    def accept(self) -> None:
        with self._folder, self._listener:
            self._policy = self._listener.accept()

    def receive(self, engine: Engine, with_base: bool) -> bool:
        """Returns whether all has come. The sender says what each bucket holds, so `with_base` changes nothing here."""
        policy = self._policy
        assert policy is not None
        try:
            while message := policy.recv():
                slot, contents, is_new = message
                if is_new:
                    self._slots[slot] = _mapped(policy)
                self._load(engine, unpack(self._slots[slot], contents))
                _synchronize(self._slots[slot].device)
                policy.send(None)
                progress.advance()
            if self._slots[0].is_cuda:
                self._slots.clear()
                policy.send(None)
        except (EOFError, ConnectionError):
            return False
        return True

    def close(self) -> None:
        if self._policy:
            self._policy.close()

    @staticmethod
    def _load(engine: Engine, bucket: dict[str, Tensor]) -> None:
        engine.load_weights({name: own.clone() for name, own in bucket.items()} if engine.keeps_tensors else bucket)


def _shared(size: int, device: torch.device, stack: ExitStack) -> tuple[Tensor, Callable[[Connection], None]]:
    """A new buffer, and a function that gives it to an engine until the stack closes."""
    if device.type == "cuda":
        with _without_expandable_segments():
            buffer = torch.empty(size, dtype=torch.uint8, device=device)
        return buffer, lambda engine: engine.send(reduce_tensor(buffer)[1])
    file = stack.enter_context(_nameless_file())
    os.ftruncate(file.fileno(), size)

    def share(engine: Connection) -> None:
        engine.send(None)
        send_handle(engine, file.fileno(), 0)

    return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8), share


@contextmanager
def _without_expandable_segments() -> Iterator[None]:
    """Another process maps an expandable segment through `pidfd_getfd`, a system call that containers deny."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    plain = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if plain == settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(plain)  # all of them, as it resets those that are left out
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


def _nameless_file() -> IO[bytes]:
    """Not in /dev/shm, of which a container has little."""
    return open(os.memfd_create("refit"), "rb") if hasattr(os, "memfd_create") else tempfile.TemporaryFile()


def _mapped(policy: Connection) -> Tensor:
    if (handle := policy.recv()) is not None:
        (arguments := list(handle))[_DEVICE_ARGUMENT] = torch.cuda.current_device()
        return rebuild_cuda_tensor(*arguments)
    with open(recv_handle(policy)) as file:
        return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":  # the other process is outside the order of this one's stream
        torch.cuda.current_stream().synchronize()
