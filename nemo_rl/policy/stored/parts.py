"""What the files of a checkpoint's `state` folder hold. docs/checkpoints.md describes them."""

from dataclasses import dataclass

from torch import Tensor

from nemo_rl.nn.weight_files import Box

MODEL, OPTIMIZER, OPTIMIZER_GROUP = "model/", "optimizer/", "optimizer_group/"
VALUES_FILE, RANK_FILES = "values.json", "rank_*.safetensors"


@dataclass(frozen=True)
class Part:
    """`values` are those in `box` of the tensor that has this key and shape."""

    key: str
    shape: tuple[int, ...]
    box: Box
    values: Tensor

    @property
    def name(self) -> str:
        return f"{self.key}@{','.join(str(axis.start) for axis in self.box)}"


def parse_name(name: str) -> tuple[str, list[int]]:
    """A stored part's key, and where it starts on each axis."""
    key, _, starts = name.rpartition("@")
    return key, [int(start) for start in starts.split(",") if start]
