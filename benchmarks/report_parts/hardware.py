"""The device that the parts run on: its name, its published speed and its memory."""

import resource
import sys

import torch

from nemo_rl.cli.estimate.gpus import GIB
from nemo_rl.nn import memory
from nemo_rl.nn.device import local_device
from report_parts.section import Context, Skipped

# NVIDIA's published TFLOP/s in bfloat16 without sparsity, by the name that the driver gives a GPU. The whole name must
# match, because the forms of one chip differ in speed, and so does a MIG slice.
PEAK_TFLOPS = {
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA L4": 121,
    "NVIDIA GeForce RTX 4090": 165,
    "NVIDIA L40S": 362,
    "NVIDIA H100 80GB HBM3": 989,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA H100 NVL": 835,
    "NVIDIA H200": 989,
    "NVIDIA H200 NVL": 835,
    "NVIDIA B200": 2250,
}


def required_device(context: Context) -> torch.device:
    """The device to run on. Raises `Skipped` if it should be a GPU and there is none."""
    if context.on_gpu and not torch.cuda.is_available():
        raise Skipped("It needs a GPU.")
    return local_device()


def published_peak(device: torch.device) -> float | None:
    """The device's FLOP/s in bfloat16, if it is a known GPU."""
    tflops = PEAK_TFLOPS.get(torch.cuda.get_device_name(device)) if device.type == "cuda" else None
    return tflops * 1e12 if tflops else None


def free_bytes(device: torch.device) -> int:
    """The memory that this process can still allocate. Unlike `memory.free_bytes`, this needs no process group."""
    memory.release(device)
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else memory.host_bytes()[1]


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)


def peak_bytes(device: torch.device) -> int:
    """The peak of a GPU's tensors since `reset_peak`. On a CPU, it is the peak of the whole process since its start."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def gib(size: float) -> str:
    return f"{size / GIB:.{1 if size >= GIB else 3}f} GiB"


def tflops(rate: float) -> str:
    return f"{rate / 1e12:,.{0 if rate >= 1e13 else 3}f} TFLOP/s"
