"""Choosing the device and the dtype that a worker or an engine computes with, and measuring the device's speed."""

import os
import time
from functools import cache

import torch

from nemo_rl.errors import UserError
from nemo_rl.nn.cpu_layers import product

# An environment variable that keeps this process off its GPUs. The local runtime runs in the user's process, where
# setting CUDA_VISIBLE_DEVICES could not be undone, so it sets this variable instead.
FORCE_CPU = "NEMO_RL_FORCE_CPU"
_OLDEST_DRIVER = {"12": 525, "13": 580}  # the oldest NVIDIA driver for each major version of CUDA


def driver_fault() -> str | None:
    """A message for the user if this machine has GPUs that torch cannot use, and None otherwise."""
    if torch.cuda.is_available():
        return None
    count = torch.cuda.device_count()  # this asks NVML, which answers even if the driver is too old for torch's CUDA
    if not count:
        return None
    oldest = _OLDEST_DRIVER.get(str(torch.version.cuda).partition(".")[0])
    driver = f"NVIDIA driver {oldest} or later" if oldest else "a recent NVIDIA driver"
    gpus = "1 GPU" if count == 1 else f"{count} GPUs"
    return (
        f"This machine has {gpus}, but torch cannot use them. It is built for CUDA "
        f"{torch.version.cuda}, which needs {driver}. Compare that with nvidia-smi, and update the driver; or "
        "train on the CPU with cluster.gpus_per_node=0."
    )


def local_device() -> torch.device:
    """Select and return this process's GPU, by the LOCAL_RANK that Ray placement or torchrun set, or else the CPU."""
    if os.environ.get(FORCE_CPU):
        return torch.device("cpu")
    if fault := driver_fault():
        raise UserError(fault)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    # Unlike matrix products, float32 convolutions round to TF32 by default.
    torch.backends.cudnn.allow_tf32 = False
    return device


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """The dtype for the config key `precision`. `auto` is bfloat16 on a GPU, and float32 on a CPU."""
    if precision == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, precision)


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the FLOP/s of a square matrix product, as the best of four tries."""
    cpu_size = 1024 if dtype == torch.float32 else 256
    size = 8192 if device.type == "cuda" else cpu_size
    matrix = torch.linspace(-1, 1, size * size, device=device).sin().view(size, size).to(dtype)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()  # reading a value waits for the GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
