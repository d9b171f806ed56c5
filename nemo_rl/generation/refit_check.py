"""Checking that a refit brings every tensor."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


class RefitCheck:
    """With an adapter, the base weights are frozen, so a refit may leave out all of them once the engine has them."""

    def __init__(self, base: Mapping[str, Tensor], factors: Mapping[str, torch.Size]) -> None:
        self._base, self._factors = set(base), set(factors)
        self._shapes = {name: tensor.shape for name, tensor in base.items()} | dict(factors)
        self._missing: set[str] | None = None
        self._has_base = False
        self.version = 0

    def start(self, is_generating: bool) -> bool:
        """Return whether this refit must bring the base weights."""
        if is_generating:
            raise RuntimeError("cannot refit while requests are unfinished")
        self._has_base = self._has_base and bool(self._factors)
        self._missing = set(self._factors if self._has_base else self._shapes)
        return not self._has_base

    def add(self, name: str, shape: Sequence[int]) -> None:
        assert self._missing is not None, "no refit was started"
        if self._shapes.get(name) != tuple(shape):
            raise RuntimeError(f"the generator has no tensor {name} of shape {tuple(shape)}")
        if self._has_base and name in self._base:  # another engine has asked for it
            self._has_base = False
            self._missing |= self._base
        self._missing.discard(name)

    def finish(self, version: int) -> None:
        if self._missing:
            raise RuntimeError(f"the refit left out {len(self._missing)} tensors: {sorted(self._missing)[:5]}")
        self._missing, self._has_base, self.version = None, True, version

    def forget_base(self) -> None:
        """The engine no longer has the policy's base weights as they were sent."""
        self._has_base = False

    def check_whole(self) -> None:
        if self._missing is not None:
            raise RuntimeError("cannot generate in the middle of a refit")
