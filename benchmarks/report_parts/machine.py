"""The part that describes the machine and its software."""

import os
import platform
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import torch

from nemo_rl.nn.device import driver_fault, local_device, matmul_rate
from nemo_rl.nn.memory import host_bytes
from report_parts.hardware import gib, published_peak, tflops
from report_parts.privacy import REPOSITORY
from report_parts.section import Context, Section

PACKAGES = ("triton", "transformers", "liger-kernel", "fla-core", "flash-attn", "flash-attn-3", "flash-attn-4", "trl")
# Variables that change speed or memory. The report shows no others.
SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "CUDA_LAUNCH_BLOCKING", "OMP_NUM_THREADS")


def describe(section: Section, context: Context) -> None:
    """The GPU comes last, so that the rest is in the report even if CUDA fails to start."""
    section.table("Item", "Value")
    section.row("nemo_rl's commit", _output_of("git", "-C", str(REPOSITORY), "rev-parse", "--short", "HEAD"))
    section.row("System", f"{platform.system()} on {platform.machine()}, Python {platform.python_version()}")
    section.row("CPU", f"{_cpu_model()}, {os.cpu_count()} cores, {gib(host_bytes()[0])}")
    section.row("torch", f"{torch.__version__}, built for CUDA {torch.version.cuda}")
    for package in PACKAGES:
        section.row(package, _version(package))
    for name in SETTINGS:
        if name in os.environ:
            section.row(name, os.environ[name])
    if not context.on_gpu:
        section.summarise(f"{_cpu_model()}, torch {torch.__version__}")
        return

    driver = _output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    section.row("Driver", driver)
    if not torch.cuda.is_available():
        no_gpu = "No GPU is visible. In Docker, pass --gpus all. To run without one, pass --cpu."
        section.fail_and_stop_later_parts(driver_fault() or no_gpu)
        return
    device = local_device()
    properties = torch.cuda.get_device_properties(device)
    section.summarise(f"{properties.name}, driver {driver}, torch {torch.__version__}")
    capability = f"compute capability {properties.major}.{properties.minor}"
    section.row("GPU", f"{properties.name}, {capability}, {properties.multi_processor_count} multiprocessors")
    free, total = torch.cuda.mem_get_info(device)
    section.row("GPU memory", f"{gib(total)}, of which {gib(free)} are free")
    peak = published_peak(device)
    section.row("Published bfloat16 peak, without sparsity", tflops(peak) if peak else "unknown")
    section.row("A square matrix product in bfloat16", tflops(matmul_rate(device, torch.bfloat16)))


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"


def _cpu_model() -> str:
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return "an unknown CPU"


def _output_of(*command: str) -> str:
    """The first line that a program prints."""
    try:
        output = subprocess.run(command, capture_output=True, text=True, check=True, timeout=15).stdout
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return output.partition("\n")[0].strip()
