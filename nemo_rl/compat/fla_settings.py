"""Process-wide settings that concern flash-linear-attention (the package `fla`). `nn/kernels/table.py` applies them."""

import logging
import os

MISSING_KERNELS_LOGGER = "transformers.integrations.hub_kernels"


def enlarge_fla_index_cache() -> None:
    """Let fla remember the chunk indices of a whole pack. Call this before fla is imported.

    fla-core 0.6 waits for the GPU whenever it meets sequence offsets that are not among the last four that it saw.
    A pack (a microbatch of packed sequences) has different offsets for each level of its tree of shared prefixes.
    """
    os.environ.setdefault("FLA_TENSOR_CACHE_SIZE", "256")


def silence_advice_to_install_fla() -> None:
    """Keep transformers 5.25 from advising users to install kernels that only help in bfloat16 on a GPU."""
    logging.getLogger(MISSING_KERNELS_LOGGER).disabled = True
