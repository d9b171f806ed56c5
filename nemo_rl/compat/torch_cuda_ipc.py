"""Sharing GPU memory between two processes with torch 2.11 or later, for the weight transport `ipc`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

DEVICE_ARGUMENT = 6  # the position of `storage_device` among the arguments of `rebuild_cuda_tensor`


def export_handle(tensor: Tensor) -> Sequence[Any]:
    """A picklable handle by which another process on the same GPU can map the tensor."""
    _, rebuild_arguments = reduce_tensor(tensor)
    return rebuild_arguments


def open_handle(handle: Sequence[Any]) -> Tensor:
    """Map another process's tensor on this process's current GPU.

    The handle holds the sender's device index, but two processes may number their GPUs differently. torch has no
    public way to change the index.
    """
    arguments = list(handle)
    arguments[DEVICE_ARGUMENT] = torch.cuda.current_device()
    return rebuild_cuda_tensor(*arguments)


@contextmanager
def without_expandable_segments() -> Iterator[None]:
    """Allocate plain GPU memory inside the block, even if the user has turned on `expandable_segments`.

    Another process maps an expandable segment through `pidfd_getfd`, a system call that containers deny. torch has no
    public way to change the allocator's settings while it runs.
    """
    user_settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", "")
    plain_settings = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", user_settings)
    if plain_settings == user_settings:
        yield
        return
    # Pass all of the user's settings, because this call resets any setting that is left out.
    torch._C._accelerator_setAllocatorSettings(plain_settings)
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(user_settings)
