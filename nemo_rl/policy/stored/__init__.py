"""The `state` folder of a checkpoint, which both workers write and read alike (docs/reference/checkpoints.md).

Each rank writes one safetensors file with its *parts*: slices of tensors, named after the whole tensor and the
offsets at which they start. Tensors have transformers' names and shapes, so any parallel layout can load them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from nemo_rl.nn.weight_files import Box, StoredTensor

# The prefixes of an entry's key.
MODEL = "model/"  # followed by a weight's name
OPTIMIZER = "optimizer/"  # followed by a weight's name, a slash, and a field of its state such as "exp_avg"
OPTIMIZER_GROUP = "optimizer_group/"  # followed by a setting of the parameter group, such as "betas"

RANK_FILE = "rank_{rank}.safetensors"
VALUES_FILE = "values.json"  # the entries that are not tensors


@dataclass(frozen=True)
class Part:
    """A slice of one of a checkpoint's tensors."""

    key: str
    shape: tuple[int, ...]  # of the whole tensor
    box: Box  # where the slice lies in the whole tensor
    values: Tensor

    @property
    def name(self) -> str:
        """The part's name in a rank's file, such as "model/lm_head.weight@512,0"."""
        return f"{self.key}@{','.join(str(axis.start) for axis in self.box)}"


@dataclass
class Index:
    """What a `state` folder holds, with no tensor read yet."""

    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)  # of each whole tensor, by key
    values: dict[str, Any] = field(default_factory=dict)  # the entries that are not tensors, by key
    # For each stored part: its key, the offset at which it starts on each axis, and its unread tensor.
    parts: list[tuple[str, Sequence[int], StoredTensor]] = field(default_factory=list)


def parse_part_name(name: str) -> tuple[str, list[int]]:
    """Undo `Part.name`: return the key, and where the part starts on each axis."""
    key, _, starts = name.rpartition("@")
    return key, [int(start) for start in starts.split(",") if start]
