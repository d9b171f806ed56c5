"""Importing Megatron-Core 0.21 without its side effects on the rest of the process."""

import logging
import warnings
from functools import cache
from importlib import import_module

import torch

from nemo_rl.base.interpreter import heavy_imports
from nemo_rl.compat.hidden_imports import hide, reveal


@cache
def import_megatron() -> None:
    """Import Megatron, and undo or silence its side effects. Call this before importing any module that uses it."""
    # Megatron warns at length of optional packages that we do without, and of its use of deprecated calls.
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Megatron replaces the loader that every pickled tensor names, so any process that unpickled a tensor would import
    # Megatron. The original loader is put back below.
    torch_loader = torch.storage._load_from_bytes
    hide("flashinfer")  # vLLM installs it, and Megatron would spend seconds importing it for inference
    hide("fla")  # likewise, for Megatron's delta net. Our kernels reveal fla once they have configured it
    with heavy_imports():
        import_module("megatron.core")
    reveal("flashinfer")
    torch.storage._load_from_bytes = torch_loader
