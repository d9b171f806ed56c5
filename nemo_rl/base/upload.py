"""Copying a host tensor to a GPU without making the host wait. Batches, packing and the model's layers all use it."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Like `tensor.to(device)`, but it does not wait for the work that the GPU has queued.

    The copy goes through pinned memory, which torch keeps alive until the GPU has read it.
    """
    if device.type != "cuda" or tensor.is_cuda:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)
