"""Importing Megatron-Core 0.21 without its effects on the rest of a run."""

import logging
import warnings
from functools import cache
from importlib import import_module

import torch

from nemo_rl.base.imports import heavy_imports, hide, reveal


@cache
def import_megatron() -> None:
    # It warns at length of optional packages that we do without, and of its own use of deprecated calls.
    logging.getLogger("megatron").setLevel(logging.ERROR)
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module=r"megatron\.")
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)
    # It puts a function of its own into every pickled tensor, so that whoever received one would import it too.
    own_loader = torch.storage._load_from_bytes
    hide("flashinfer")  # which vLLM brings, and Megatron would spend seconds importing for its own inference
    hide("fla")  # likewise for its delta net. Our kernels reveal it, once they have set it up
    with heavy_imports():
        import_module("megatron.core")
    reveal("flashinfer")
    torch.storage._load_from_bytes = own_loader
