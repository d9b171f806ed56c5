"""The weight transport `ipc`: a policy rank sends weights through shared memory to engines on the same GPU or node.

One such transfer to the generation engines is a *refit*. It goes in *buckets*: groups of tensors packed into a buffer.

Two buffers (*slots*) take turns, so that the rank packs one while the engine loads the other. The two processes talk
over a Unix socket:

1. For each bucket, the sender sends the slot's number and a list of the tensors in it. If the slot's buffer is new, a
   handle to the buffer follows.
2. The engine loads the bucket and acknowledges it, after which the slot may be filled again.
3. The sender ends the refit with None. On a GPU, the engine then unmaps the buffers and acknowledges that too.
"""

import mmap
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Client, Connection, Listener
from multiprocessing.reduction import recv_handle, send_handle
from typing import IO, Any

import torch
from torch import Tensor

from nemo_rl.base.worker_process import report_progress
from nemo_rl.compat import torch_cuda_ipc
from nemo_rl.compat.python_syscalls import memfd_create
from nemo_rl.generation.protocol import Engine
from nemo_rl.generation.weight_sync.buckets import BucketStream, contents_of, pack, size_of, unpack

SLOTS = 2


class IpcSender:
    """The sending end, in a policy rank. It never raises for a lost engine, because the driver notices that itself."""

    def __init__(self, stream: BucketStream, addresses: Sequence[str]) -> None:
        """Connect to the sockets of the engines that this rank serves. There may be none."""
        self._stream = stream
        self._expected_engines = len(addresses)
        self._slots: dict[int, Tensor] = {}
        self._connections: list[Connection] = []
        for address in addresses:
            with suppress(OSError):
                self._connections.append(Client(address, "AF_UNIX"))

    def send(self, with_base: bool) -> bool:
        """Send one refit, and return whether every engine got all of it.

        `with_base=False` leaves out the frozen base weights, and sends only the LoRA factors.

        If an engine is lost, the others are still served. Even with none left, this rank goes through all buckets,
        because the policy's other ranks need it in their collectives.
        """
        sent = 0
        for bucket in self._stream.buckets(self._stream.all_weights(with_base)):
            if not self._connections:
                continue
            if sent >= SLOTS:
                self._await_acknowledgement()  # the engines must be done with the slot's previous bucket
            self._send_bucket(bucket, slot=sent % SLOTS)
            sent += 1
        for _ in range(min(sent, SLOTS)):
            self._await_acknowledgement()
        self._for_each_engine(Connection.send, None)

        # GPU buffers are freed. Host buffers are reused, because allocating new pages takes longer than filling them.
        if self._stream.worker.device.type == "cuda":
            self._await_acknowledgement()
            self._slots.clear()
            torch.cuda.ipc_collect()
        return len(self._connections) == self._expected_engines

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _send_bucket(self, bucket: dict[str, Tensor], slot: int) -> None:
        device = self._stream.worker.device
        contents = contents_of(bucket)
        size = size_of(contents)
        with ExitStack() as open_files:
            send_buffer_handle = None
            if slot not in self._slots or len(self._slots[slot]) < size:
                capacity = max(size, self._stream.bucket_bytes)
                self._slots[slot], send_buffer_handle = allocate_shared(capacity, device, open_files)
            pack(bucket, self._slots[slot])
            synchronize(device)
            has_new_buffer = send_buffer_handle is not None
            self._for_each_engine(Connection.send, (slot, contents, has_new_buffer))
            if send_buffer_handle:
                self._for_each_engine(send_buffer_handle)

    def _await_acknowledgement(self) -> None:
        self._for_each_engine(Connection.recv)

    def _for_each_engine(self, action: Callable[..., object], *arguments: Any) -> None:
        """Call `action(connection, *arguments)` for each engine, and drop the engines whose connection breaks."""
        for connection in list(self._connections):
            try:
                action(connection, *arguments)
            except (EOFError, OSError):
                self._connections.remove(connection)


class IpcReceiver:
    """The receiving end, in an engine. It listens at `address` until one policy rank has connected."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()  # only this user can enter it
        self.address = os.path.join(self._folder.name, "refit")
        self._listener = Listener(self.address, "AF_UNIX")
        self._sender: Connection | None = None
        self._slots: dict[int, Tensor] = {}

    def accept(self) -> None:
        """Wait for the sender to connect, and remove the socket's file."""
        with self._folder, self._listener:
            self._sender = self._listener.accept()

    def receive(self, engine: Engine, with_base: bool) -> bool:
        """Load one refit into the engine, and return whether all of it came.

        The sender says what each bucket holds, so this transport does not need `with_base`.
        """
        sender = self._sender
        assert sender is not None
        try:
            while message := sender.recv():
                slot, contents, has_new_buffer = message
                if has_new_buffer:
                    self._slots[slot] = map_shared(sender)
                _load(engine, unpack(self._slots[slot], contents))
                synchronize(self._slots[slot].device)
                sender.send(None)
                report_progress()
            if self._slots[0].is_cuda:
                self._slots.clear()
                sender.send(None)
        except (EOFError, ConnectionError):
            return False
        return True

    def close(self) -> None:
        if self._sender:
            self._sender.close()


def _load(engine: Engine, bucket: dict[str, Tensor]) -> None:
    if engine.keeps_tensors:  # the slot will be overwritten
        bucket = {name: tensor.clone() for name, tensor in bucket.items()}
    engine.load_weights(bucket)


def allocate_shared(
    size: int, device: torch.device, open_files: ExitStack
) -> tuple[Tensor, Callable[[Connection], None]]:
    """Allocate a uint8 buffer that another process can map.

    Returns the buffer, and a function that sends an engine a handle to it. The function works until `open_files`
    closes.
    """
    if device.type == "cuda":
        with torch_cuda_ipc.without_expandable_segments():
            buffer = torch.empty(size, dtype=torch.uint8, device=device)

        def send_cuda_handle(connection: Connection) -> None:
            connection.send(torch_cuda_ipc.export_handle(buffer))

        return buffer, send_cuda_handle

    file = open_files.enter_context(_anonymous_file())
    os.ftruncate(file.fileno(), size)

    def send_file_descriptor(connection: Connection) -> None:
        connection.send(None)  # in place of a CUDA handle
        send_handle(connection, file.fileno(), 0)

    return _map_file(file.fileno()), send_file_descriptor


def map_shared(sender: Connection) -> Tensor:
    """Receive the handle to a buffer that the sender made with `allocate_shared`, and map the buffer."""
    cuda_handle = sender.recv()
    if cuda_handle is not None:
        return torch_cuda_ipc.open_handle(cuda_handle)
    with open(recv_handle(sender)) as file:
        return _map_file(file.fileno())


def _map_file(descriptor: int) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8)


def _anonymous_file() -> IO[bytes]:
    """Open a file without a name. It avoids /dev/shm, which is small in containers."""
    if sys.platform == "linux":
        return open(memfd_create("refit"), "rb")
    return tempfile.TemporaryFile()


def synchronize(device: torch.device) -> None:
    """Wait for this process's copies, because the other process's CUDA stream is not ordered after them."""
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()
