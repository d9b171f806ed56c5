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
    """Call this before importing any module that imports Megatron."""
    # Megatron warns at length of optional packages that we do without, and of its use of deprecated calls.
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # Megatron replaces the function that every pickled tensor names, so whoever received one would import Megatron.
    torch_loader = torch.storage._load_from_bytes
    hide("flashinfer")  # vLLM installs it, and Megatron would spend seconds importing it for inference
    hide("fla")  # likewise, for its delta net. Our kernels reveal it once they have set it up
    with heavy_imports():
        import_module("megatron.core")
    reveal("flashinfer")
    torch.storage._load_from_bytes = torch_loader
