"""Choosing the version of FlashAttention behind torch's `varlen_attn`."""

from collections.abc import Callable
from importlib.metadata import distributions

import torch
from torch.nn import attention

from nemo_rl.errors import first_line

# By a GPU's major capability, in the order of preference: torch's name for a version, and its distribution.
# A module would not tell, since flash-attn 2.8 has an early draft of version 4's.
_FA3, _FA4 = ("FA3", "flash-attn-3"), ("FA4", "flash-attn-4")
_NEWER = {9: (_FA3, _FA4), 10: (_FA4,)}


def version() -> int:
    return int((attention.current_flash_attention_impl() or "FA2")[-1])


def use_newest(device: torch.device, check: Callable[[], str | None]) -> str | None:
    """Switch this process to the first that is installed and passes `check`. If all fail it, say how the first did."""
    faults = []
    for name, package in _NEWER.get(torch.cuda.get_device_capability(device)[0], ()):
        if not list(distributions(name=package)):
            continue
        try:
            attention.activate_flash_attention_impl(name)
            fault = check()
        except Exception as error:  # such as a build for another torch
            fault = first_line(error)
        if not fault:
            return None
        faults.append(f"FlashAttention {name[-1]} fails ({fault})")
        if version() > 2:
            attention.restore_flash_attention_impl()
    return faults[0] if faults else None
