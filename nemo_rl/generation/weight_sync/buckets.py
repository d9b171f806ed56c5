"""A bucket: some tensors of a refit, end to end in one buffer."""

from collections.abc import Mapping, Sequence
from math import prod

import torch
from torch import Tensor

# Large enough that a broadcast's latency no longer shows; on a CPU, small enough that packing overlaps with loading.
BUCKET_BYTES = {"cuda": 256 * 2**20, "cpu": 32 * 2**20}
_ALIGNMENT = 256

type Contents = Sequence[tuple[str, Sequence[int], str]]  # each tensor's name, shape and dtype


def contents_of(bucket: Mapping[str, Tensor]) -> Contents:
    return [(name, list(own.shape), str(own.dtype).removeprefix("torch.")) for name, own in bucket.items()]


def size_of(contents: Contents) -> int:
    return sum(_aligned(prod(shape) * getattr(torch, dtype).itemsize) for _, shape, dtype in contents)


def unpack(buffer: Tensor, contents: Contents) -> dict[str, Tensor]:
    """Views of the buffer, which is of bytes."""
    views, start = {}, 0
    for name, shape, dtype in contents:
        size = prod(shape) * getattr(torch, dtype).itemsize
        views[name] = buffer[start : start + size].view(getattr(torch, dtype)).view(tuple(shape))
        start += _aligned(size)
    return views


def pack(bucket: Mapping[str, Tensor], buffer: Tensor) -> None:
    for name, place in unpack(buffer, contents_of(bucket)).items():
        place.copy_(bucket[name])


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
