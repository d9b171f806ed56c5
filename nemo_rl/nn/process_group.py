"""Joining the ranks of the policy, or of a vLLM replica."""

import os
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

from nemo_rl.base import ports

# Names a file that all ranks can reach, in place of MASTER_ADDR. torch's TCP store listens on every interface.
RENDEZVOUS_FILE = "NEMO_RL_RENDEZVOUS_FILE"
# The other ranks wait while rank 0 downloads and reads a checkpoint.
TIMEOUT = timedelta(hours=2)


def join_process_group(device: torch.device, host_tensors: bool = False) -> None:
    """Join the group that RANK and WORLD_SIZE describe, or form a group of one. An existing one is kept.

    `host_tensors` says that ranks with GPUs will also reduce tensors in host memory.
    """
    if dist.is_initialized():
        return
    backend = "gloo" if device.type != "cuda" else "cpu:gloo,cuda:nccl" if host_tensors else "nccl"
    rank, size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
    if "MASTER_ADDR" in os.environ and RENDEZVOUS_FILE not in os.environ:
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        if "TORCHELASTIC_RUN_ID" in os.environ:  # torchrun may serve the store itself
            dist.init_process_group(backend, timeout=TIMEOUT)
            return
        held = ports.take(port) if rank == 0 else None
        tcp = dist.TCPStore(address, port, size, rank == 0, TIMEOUT, master_listen_fd=held.detach() if held else None)
        dist.init_process_group(backend, store=tcp, rank=rank, world_size=size, timeout=TIMEOUT)
        return
    # All ranks are on this machine, so their sockets need not be visible from any other.
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(variable, "lo0" if sys.platform == "darwin" else "lo")
    store = dist.FileStore(os.environ[RENDEZVOUS_FILE], size) if size > 1 else dist.HashStore()
    store.set_timeout(TIMEOUT)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
