"""Reading any part of a checkpoint's tensors, whatever layout and format they were stored in."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nemo_rl.base import plain_json
from nemo_rl.errors import UserError, first_line, is_out_of_memory
from nemo_rl.nn.weight_files import Box, StoredTensor, open_file, overlap, shape_of, whole_box, within
from nemo_rl.policy.stored import format_1
from nemo_rl.policy.stored.parts import OPTIMIZER, RANK_FILES, VALUES_FILE, parse_name


class StoredState:
    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.values: dict[str, Any] = {}  # the entries that are no tensors
        self._parts: dict[str, list[tuple[Box, StoredTensor]]] = defaultdict(list)
        with self._reading():
            is_old = not (self.folder / VALUES_FILE).exists()
            self.shapes, self.values, parts = (format_1.open_state if is_old else _open_state)(self.folder)
            for key, starts, part in parts:
                box = tuple(slice(at, at + size) for at, size in zip(starts, part.shape, strict=True))
                self._parts[key].append((box, part))

    @property
    def has_optimizer_state(self) -> bool:
        return any(key.startswith(OPTIMIZER) for key in [*self.shapes, *self.values])

    def check_shape(self, key: str, shape: tuple[int, ...]) -> None:
        self._check_has(key)
        if self.shapes[key] != tuple(shape):
            raise UserError(f"In {self.folder}, {key} has the shape {self.shapes[key]}, and not {tuple(shape)}.")

    def like(self, key: str) -> Tensor:
        """Its shape and dtype, on the meta device."""
        self._check_has(key)
        return torch.empty(self.shapes[key], dtype=self._parts[key][0][1].dtype, device="meta")

    def whole(self, key: str, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.empty_like(self.like(key), dtype=dtype, device="cpu")
        self.read_into(values, key, self.shapes[key], whole_box(values.shape))
        return values

    def read_into(self, values: Tensor, key: str, shape: tuple[int, ...], box: Box) -> None:
        """Fill `values` with that part of the tensor, which must have been stored with this `shape`."""
        self.check_shape(key, shape)
        filled = 0
        with self._reading():
            for place, part in self._parts[key]:
                if (both := overlap(place, box)) is not None:
                    values[within(both, box)].copy_(part.read(within(both, place)))
                    filled += prod(shape_of(both))
        if filled != values.numel():
            raise UserError(f"The checkpoint in {self.folder} lacks a part of {key}.")

    def _check_has(self, key: str) -> None:
        if key not in self._parts:
            raise UserError(f"The checkpoint in {self.folder} lacks {key}.")

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # each format has exceptions of its own
            if is_out_of_memory(error):
                raise
            raise UserError(f"Cannot read the checkpoint in {self.folder} ({first_line(error)}).") from error


def _open_state(folder: Path) -> format_1.Opened:
    shapes, parts = dict[str, tuple[int, ...]](), list[Any]()
    for file in sorted(own for own in folder.iterdir() if re.fullmatch(RANK_FILES.replace("*", r"\d+"), own.name)):
        tensors, metadata = open_file(file)
        shapes |= {key: tuple(shape) for key, shape in json.loads(metadata["shapes"]).items()}
        parts += [(*parse_name(name), part) for name, part in tensors.items()]
    return shapes, plain_json.loads((folder / VALUES_FILE).read_bytes()), parts
