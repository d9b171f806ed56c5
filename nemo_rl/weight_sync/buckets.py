"""Cutting a stream of weights into buckets, and a bucket's form in the object store."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BUCKET_BYTES = 128 * 2**20

# Ray maps NumPy arrays without copying them, but pickles tensors; and NumPy has no bfloat16.
type RawBucket = dict[str, tuple[NDArray[Any], torch.dtype, torch.Size]]


def buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor travels alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def to_raw(bucket: Mapping[str, Tensor]) -> RawBucket:
    # Not `numpy()`, which would pin the size of the tensor's storage for good, and so keep it from being offloaded.
    return {
        name: (np.from_dlpack(tensor.cpu().reshape(-1).view(torch.uint8)), tensor.dtype, tensor.shape)
        for name, tensor in bucket.items()
    }


def from_raw(bucket: RawBucket) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the arrays are read-only
        return {name: torch.from_numpy(raw).view(dtype).view(shape) for name, (raw, dtype, shape) in bucket.items()}
