"""Setting up torch's default process group for the ranks of a model or of a vLLM replica.

The runtime describes a `Rendezvous` in each rank's environment variables, and the rank calls `join_process_group`.
"""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_rl.base.worker_process import take_reserved_port
from nemo_rl.compat import torch_gloo

# This environment variable names a file that all ranks can reach. On one machine it replaces MASTER_ADDR, because
# torch's TCP store listens on every interface.
RENDEZVOUS_FILE = "NEMO_RL_RENDEZVOUS_FILE"
_TIMEOUT = "NEMO_RL_COLLECTIVE_TIMEOUT_SECONDS"


@dataclass(frozen=True)
class Rendezvous:
    """Where the ranks of a group find each other: in `file` if it is set, and otherwise at `address` and `port`."""

    seconds: float  # the timeout for meeting, and for every collective
    file: str | None = None
    address: str = ""
    port: int = 0

    def as_environment(self) -> dict[str, str]:
        """The environment variables from which `join_process_group` reads this rendezvous."""
        if self.file:
            return {RENDEZVOUS_FILE: self.file, _TIMEOUT: str(self.seconds)}
        return {"MASTER_ADDR": self.address, "MASTER_PORT": str(self.port), _TIMEOUT: str(self.seconds)}

    def open(self, is_host: bool) -> dist.Store:
        """Connect to the group's store. Over TCP, exactly one rank is the host, and serves the store."""
        timeout = timedelta(seconds=self.seconds)
        if self.file:
            _stay_on_loopback()
            store = dist.FileStore(self.file, -1)
            store.set_timeout(timeout)
            return store
        reserved_socket = take_reserved_port(self.port) if is_host else None
        listener = reserved_socket.detach() if reserved_socket else None
        return dist.TCPStore(self.address, self.port, None, is_host, timeout, master_listen_fd=listener)


def collective_timeout() -> timedelta:
    """How long a collective may wait for other ranks."""
    return timedelta(seconds=float(os.environ.get(_TIMEOUT, 7200)))


def join_process_group(device: torch.device, host_tensors: bool = False) -> None:
    """Join the group that RANK and WORLD_SIZE describe, or form a group of one. An existing group is kept.

    `host_tensors` says that ranks with GPUs will also reduce tensors in host memory.
    """
    torch_gloo.use_one_thread_per_group()
    if dist.is_initialized():
        return
    backend = "gloo"
    if device.type == "cuda":
        backend = "cpu:gloo,cuda:nccl" if host_tensors else "nccl"
    rank = int(os.environ.get("RANK", "0"))
    size = int(os.environ.get("WORLD_SIZE", "1"))
    timeout = collective_timeout()
    meets_over_tcp = "MASTER_ADDR" in os.environ and RENDEZVOUS_FILE not in os.environ
    if meets_over_tcp and "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun may serve the store itself
        dist.init_process_group(backend, timeout=timeout)
        return

    seconds = timeout.total_seconds()
    if meets_over_tcp:
        rendezvous = Rendezvous(seconds, address=os.environ["MASTER_ADDR"], port=int(os.environ["MASTER_PORT"]))
        store = rendezvous.open(is_host=rank == 0)
    elif size > 1:
        store = Rendezvous(seconds, file=os.environ[RENDEZVOUS_FILE]).open(is_host=rank == 0)
    else:
        _stay_on_loopback()
        store = dist.HashStore()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _stay_on_loopback() -> None:
    """Keep the sockets of gloo and NCCL invisible from other machines. All ranks must be on this machine."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
