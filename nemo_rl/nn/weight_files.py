"""Reading parts of the tensors in safetensors files, and writing such a file one tensor at a time."""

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
from safetensors.torch import _TYPES as _LIBRARY_TYPES
from torch import Tensor

from nemo_rl.base import progress

type Box = tuple[slice, ...]  # a part of a tensor, with a start and a stop on each axis

_LENGTH = struct.Struct("<Q")
_TYPES = {name: dtype for name, dtype in _LIBRARY_TYPES.items() if dtype is not None}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}


def whole_box(shape: Iterable[int]) -> Box:
    return tuple(slice(0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(part.stop - part.start for part in box)


def within(inner: Box, outer: Box) -> Box:
    """The part `inner` of a tensor, as an index into its part `outer`."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))


def overlap(first: Box, second: Box) -> Box | None:
    both = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(first, second, strict=True))
    return both if all(part.start < part.stop for part in both) else None


@dataclass(frozen=True)
class StoredTensor:
    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[Box], Tensor]  # the result may be a view of the file, which stays mapped while that lives

    def whole(self) -> Tensor:
        return self.read(whole_box(self.shape))


def open_file(path: Path | str) -> tuple[dict[str, StoredTensor], dict[str, str]]:
    """The file's tensors, unread, and its metadata.

    Each read maps its own tensor. The library maps the whole file, so all that had been read would stay resident.
    """
    with safe_open(path, "pt"), open(path, "rb") as file:  # which checks the header
        header = json.loads(file.read(*_LENGTH.unpack(file.read(_LENGTH.size))))
        start = file.tell()

    def stored(dtype: str, shape: list[int], data_offsets: list[int]) -> StoredTensor:
        def read(box: Box) -> Tensor:
            if not prod(shape):
                return torch.empty(shape_of(box), dtype=_TYPES[dtype])
            progress.advance()
            raw = np.memmap(path, np.uint8, "c", start + data_offsets[0], data_offsets[1] - data_offsets[0])
            return torch.frombuffer(raw, dtype=_TYPES[dtype]).view(shape)[box]

        return StoredTensor(tuple(shape), _TYPES[dtype], read)

    metadata = header.pop("__metadata__", None) or {}
    return {name: stored(**entry) for name, entry in header.items()}, metadata


def buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor is alone."""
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


def write_file(
    path: Path, listing: Mapping[str, Tensor], values: Iterable[Tensor], metadata: Mapping[str, str]
) -> None:
    """`values` come in the order of `listing`, whose tensors only give shapes and dtypes.

    The library's writer needs all tensors in host memory at once.
    """
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in sorted(listing, key=lambda name: -listing[name].itemsize):  # so that each is aligned
        like, start, end = listing[name], end, end + listing[name].nbytes
        header[name] = {"dtype": _TYPE_NAMES[like.dtype], "shape": list(like.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        first = file.write(_LENGTH.pack(len(text)) + text)
        values = iter(values)
        for name, like in listing.items():
            tensor = next(values)
            assert (tensor.shape, tensor.dtype) == (like.shape, like.dtype), name
            file.seek(first + header[name]["data_offsets"][0])
            # Not `numpy()`, which would pin the size of the tensor's storage, and so keep it from being offloaded.
            file.write(np.from_dlpack(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8)).data)
            del tensor
            progress.advance()
        file.flush()
        os.fsync(file.fileno())
