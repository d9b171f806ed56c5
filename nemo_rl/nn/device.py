"""The device that this process computes on."""

import os
import time
from functools import cache

import torch

from nemo_rl.errors import UserError
from nemo_rl.nn.cpu_layers import product

_LEAST_DRIVER = {"12": 525, "13": 580}  # by the major version of CUDA


def driver_fault() -> str | None:
    """torch counts GPUs through NVML, which also answers when the driver is too old for its CUDA."""
    if torch.cuda.is_available() or not (count := torch.cuda.device_count()):
        return None
    least = _LEAST_DRIVER.get(str(torch.version.cuda).partition(".")[0])
    driver = f"NVIDIA driver {least} or later" if least else "a recent NVIDIA driver"
    return (
        f"This machine has {count} GPU{'s' * (count > 1)}, but torch cannot use them. It is built for CUDA "
        f"{torch.version.cuda}, which needs {driver}. Compare that with nvidia-smi, and update the driver; or "
        "train on the CPU with cluster.gpus_per_node=0."
    )


def local_device() -> torch.device:
    """This process's GPU, by the LOCAL_RANK that Ray placement or torchrun set, or else the CPU."""
    if fault := driver_fault():
        raise UserError(fault)
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    torch.backends.cudnn.allow_tf32 = False  # unlike products, float32 convolutions round to ten bits by default
    return device


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    if precision == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return getattr(torch, precision)


@cache
def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the FLOP/s of a square matrix product, as the best of four tries."""
    size = 8192 if device.type == "cuda" else 1024 if dtype == torch.float32 else 256
    matrix = torch.linspace(-1, 1, size * size, device=device).sin().view(size, size).to(dtype)
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        product(matrix, matrix)[0, 0].item()  # reading a value waits for the GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
