"""The device that this process computes on."""

import os
import time
from functools import cache

import torch


def local_device() -> torch.device:
    """This process's GPU, by the LOCAL_RANK that Ray placement or torchrun set, or else the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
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
        (matrix @ matrix.T)[0, 0].item()  # reading a value waits for the GPU
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds)
