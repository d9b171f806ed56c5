"""Joining the ranks of the policy, or of a vLLM replica."""

import os
import sys
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_rl.base import ports

# Names a file that all ranks can reach, in place of MASTER_ADDR. torch's TCP store listens on every interface.
RENDEZVOUS_FILE = "NEMO_RL_RENDEZVOUS_FILE"
_TIMEOUT = "NEMO_RL_COLLECTIVE_TIMEOUT_SECONDS"


@dataclass(frozen=True)
class Rendezvous:
    """Where ranks meet: in a file, or else at a port. `seconds` is how long they ever wait for each other."""

    seconds: float
    file: str | None = None
    address: str = ""
    port: int = 0

    def as_environment(self) -> dict[str, str]:
        tcp = {"MASTER_ADDR": self.address, "MASTER_PORT": str(self.port)}
        return ({RENDEZVOUS_FILE: self.file} if self.file else tcp) | {_TIMEOUT: str(self.seconds)}

    def open(self, is_host: bool) -> dist.Store:
        timeout = timedelta(seconds=self.seconds)
        if self.file:
            _stay_on_loopback()
            (store := dist.FileStore(self.file, -1)).set_timeout(timeout)
            return store
        held = ports.take(self.port) if is_host else None
        listener = held.detach() if held else None
        return dist.TCPStore(self.address, self.port, None, is_host, timeout, master_listen_fd=listener)


def collective_timeout() -> timedelta:
    return timedelta(seconds=float(os.environ.get(_TIMEOUT, 7200)))


def join_process_group(device: torch.device, host_tensors: bool = False) -> None:
    """Join the group that RANK and WORLD_SIZE describe, or form a group of one. An existing one is kept.

    `host_tensors` says that ranks with GPUs will also reduce tensors in host memory.
    """
    if dist.is_initialized():
        return
    backend = "gloo" if device.type != "cuda" else "cpu:gloo,cuda:nccl" if host_tensors else "nccl"
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    timeout = collective_timeout()
    if "MASTER_ADDR" in os.environ and RENDEZVOUS_FILE not in os.environ:
        if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun may serve the store itself
            dist.init_process_group(backend, timeout=timeout)
            return
        place = Rendezvous(timeout.total_seconds(), None, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    elif size > 1:
        place = Rendezvous(timeout.total_seconds(), os.environ[RENDEZVOUS_FILE])
    else:
        place = None
        _stay_on_loopback()
    store = place.open(is_host=rank == 0) if place else dist.HashStore()
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def _stay_on_loopback() -> None:
    """All ranks are on this machine, so their sockets need not be visible from any other."""
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
