"""Measuring a rank's memory, mainly to choose the token budget of a microbatch automatically.

Without GPUs, the ranks are taken to share the memory of one machine equally.
"""

import ctypes
import gc
import os
import platform
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import psutil
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

# The share of the free memory that a pass may use. The rest is for fragmentation, and for any memory use that the
# trial pass (see `MemoryTrial`) does not show.
USABLE_SHARE = 0.85
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class MemoryTrial:
    """The bytes that a trial pass allocated at its peak, and the bytes that are free for a pass."""

    peak: int
    room: int

    @classmethod
    def of(cls, run: Callable[[], object], device: torch.device, masters: Iterable[Tensor]) -> Self:
        """Measure the trial pass `run`.

        `masters` are the master weights. `room` leaves out the size of their two Adam moments, which the optimizer
        allocates later.
        """
        peak = peak_bytes(run, device)
        local_parts = (master.to_local() if isinstance(master, DTensor) else master for master in masters)
        moment_bytes = 2 * sum(tensor.nbytes for tensor in local_parts if tensor.device == device)
        return cls(peak, int(USABLE_SHARE * (free_bytes(device) - moment_bytes)))


def total_bytes(device: torch.device) -> int:
    """The memory of this rank's GPU, or its share of the host's memory."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return host_bytes()[0] // dist.get_world_size()


def free_bytes(device: torch.device) -> int:
    """The memory that this rank can still allocate, after releasing what is unused."""
    release(device)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes()


def free_host_bytes() -> int:
    """This rank's share of its node's free memory."""
    return host_bytes()[1] // int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))


def host_bytes() -> tuple[int, int]:
    """The host's total and free memory, capped by any container's cgroup limit, which psutil ignores."""
    machine = psutil.virtual_memory()
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return min(machine.total, limit), min(machine.available, limit - int(used["anon"]) - int(used["shmem"]))
    return machine.total, machine.available


def release(device: torch.device) -> None:
    """Collect garbage, and return the memory that torch's GPU allocator or glibc has kept for later."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def peak_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The most memory that tensors take during `action`, beyond what they took before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    # The host's allocator keeps no statistics, so the peak comes from the profiler's record of allocations.
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        action()
    results: Any = profile.kineto_results
    changes = sorted((event.start_ns(), event.nbytes()) for event in results.events() if event.name() == "[memory]")
    return max(accumulate(size for _, size in changes), default=0)
