"""Measuring this rank's memory. Without GPUs, the ranks are taken to share one machine's."""

import gc
import os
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

USABLE = 0.85  # of the free memory; the rest is for fragmentation, and for what a trial does not show
CGROUP = Path("/sys/fs/cgroup")


@dataclass(frozen=True)
class MemoryTrial:
    """The bytes that a trial pass allocated at its peak, and the bytes that are free for a pass."""

    peak: int
    room: int

    @classmethod
    def of(cls, run: Callable[[], object], device: torch.device, masters: Iterable[Tensor]) -> Self:
        """Measure `run`. Room is set aside for two moments of each of `masters`, which the optimizer adds later."""
        peak = peak_bytes(run, device)
        local = (master.to_local() if isinstance(master, DTensor) else master for master in masters)
        moments = 2 * sum(tensor.nbytes for tensor in local if tensor.device == device)
        return cls(peak, int(USABLE * (free_bytes(device) - moments)))


def total_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[1]
    return host_bytes()[0] // dist.get_world_size()


def free_bytes(device: torch.device) -> int:
    release(device)
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return free_host_bytes()


def free_host_bytes() -> int:
    """This rank's share of its node's."""
    return host_bytes()[1] // int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))


def host_bytes() -> tuple[int, int]:
    """All and free memory. psutil knows the machine's, but not a container's limit."""
    machine = psutil.virtual_memory()
    with suppress(OSError, ValueError):  # there is no such file, or it says "max"
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
        return min(machine.total, limit), min(machine.available, limit - int(used["anon"]) - int(used["shmem"]))
    return machine.total, machine.available


def release(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


def peak_bytes(action: Callable[[], object], device: torch.device) -> int:
    """The most that tensors take during `action`, beyond what they took before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        action()
        return torch.cuda.max_memory_allocated(device) - before
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler reports each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profile:  # the host's allocator keeps no count
        action()
    results: Any = profile.kineto_results
    changes = sorted((event.start_ns(), event.nbytes()) for event in results.events() if event.name() == "[memory]")
    return max(accumulate(size for _, size in changes), default=0)
