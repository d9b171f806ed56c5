"""Checking that a refit brings every tensor."""

from collections.abc import Mapping, Sequence

from torch import Tensor


class RefitCheck:
    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        self._shapes = {name: tuple(tensor.shape) for name, tensor in weights.items()}
        self._missing: set[str] | None = None
        self.version = 0

    def start(self, is_generating: bool) -> None:
        if is_generating:
            raise RuntimeError("cannot refit while requests are unfinished")
        self._missing = set(self._shapes)

    def add(self, name: str, shape: Sequence[int]) -> None:
        assert self._missing is not None, "no refit was started"
        if self._shapes.get(name) != tuple(shape):
            raise RuntimeError(f"the generator has no tensor {name} of shape {tuple(shape)}")
        self._missing.discard(name)

    def finish(self, version: int) -> None:
        if self._missing:
            raise RuntimeError(f"the refit left out {len(self._missing)} tensors: {sorted(self._missing)[:5]}")
        self._missing, self.version = None, version

    def check_whole(self) -> None:
        if self._missing is not None:
            raise RuntimeError("cannot generate in the middle of a refit")
