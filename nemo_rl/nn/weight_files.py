"""Reading slices of the tensors in safetensors files, and writing such a file one tensor at a time.

Model loading, checkpoints and export use this in place of the safetensors library, to keep little in host memory.
"""

import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from nemo_rl.base.worker_process import report_progress
from nemo_rl.compat.safetensors_dtypes import DTYPES_BY_NAME, NAMES_BY_DTYPE

type Box = tuple[slice, ...]  # a rectangular slice of a tensor, with a start and a stop on each axis

# A file is the length of its header, the header in JSON, and then the tensors' bytes.
_LENGTH = struct.Struct("<Q")


def whole_box(shape: Iterable[int]) -> Box:
    """The box that covers all of a tensor of this shape."""
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    """The shape of the slice that a box selects."""
    return tuple(part.stop - part.start for part in box)


def within(inner: Box, outer: Box) -> Box:
    """The box `inner` relative to the box `outer` that contains it: `tensor[outer][result]` is `tensor[inner]`."""
    axes = zip(inner, outer, strict=True)
    return tuple(slice(part.start - origin.start, part.stop - origin.start) for part, origin in axes)


def overlap(first: Box, second: Box) -> Box | None:
    """The intersection of two boxes, or None if it is empty."""
    axes = zip(first, second, strict=True)
    common = tuple(slice(max(left.start, right.start), min(left.stop, right.stop)) for left, right in axes)
    return common if all(part.start < part.stop for part in common) else None


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, which is read on demand."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Box], Tensor]  # the result may be a view of the file, which stays mapped while the view lives

    def whole(self) -> Tensor:
        return self.read(whole_box(self.shape))


def open_file(path: Path | str) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """Open a safetensors file, and return its tensors, which are read on demand, and its metadata.

    Each read memory-maps only one tensor. The safetensors library maps the whole file, which would keep every tensor
    that has been read in resident memory.
    """
    with safe_open(path, "pt"), open(path, "rb") as file:  # `safe_open` validates the header
        (header_length,) = _LENGTH.unpack(file.read(_LENGTH.size))
        header = json.loads(file.read(header_length))
        data_start = file.tell()

    def stored(dtype: str, shape: list[int], data_offsets: list[int]) -> StoredTensor:
        def read(box: Box) -> Tensor:
            if not prod(shape):
                return torch.empty(shape_of(box), dtype=DTYPES_BY_NAME[dtype])
            report_progress()
            start, end = data_offsets
            raw = np.memmap(path, np.uint8, mode="c", offset=data_start + start, shape=end - start)
            return torch.frombuffer(raw, dtype=DTYPES_BY_NAME[dtype]).view(shape)[box]

        return StoredTensor(tuple(shape), DTYPES_BY_NAME[dtype], read)

    metadata = header.pop("__metadata__", None) or {}
    return {name: stored(**entry) for name, entry in header.items()}, metadata


def buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Group consecutive tensors into buckets of at most `limit` bytes. A larger tensor is alone in its bucket."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket = {}
            size = 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def write_file(
    path: Path, listing: Mapping[str, Tensor], values: Iterable[Tensor], metadata: Mapping[str, str]
) -> None:
    """Write a safetensors file, with one tensor in host memory at a time. The library's writer needs them all at once.

    Args:
        path: The file, which is synced to disk.
        listing: The names, shapes and dtypes of the tensors. Their values are not read.
        values: The tensors to write, in the order of `listing`.
        metadata: For the file's header.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    # The dtypes with the most bytes go first, so that every tensor's offset is a multiple of its element size.
    for name in sorted(listing, key=lambda name: -listing[name].itemsize):
        listed = listing[name]
        start = end
        end += listed.nbytes
        header[name] = {
            "dtype": NAMES_BY_DTYPE[listed.dtype],
            "shape": list(listed.shape),
            "data_offsets": [start, end],
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        data_start = file.write(_LENGTH.pack(len(text)) + text)
        values = iter(values)
        for name, listed in listing.items():
            tensor = next(values)
            assert (tensor.shape, tensor.dtype) == (listed.shape, listed.dtype), name
            file.seek(data_start + header[name]["data_offsets"][0])
            # Not `numpy()`, which makes the tensor's storage non-resizable. Offloading has to resize it.
            raw = np.from_dlpack(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8))
            file.write(raw.data)
            del tensor, raw  # free this tensor before `values` produces the next
            report_progress()
        file.flush()
        os.fsync(file.fileno())
