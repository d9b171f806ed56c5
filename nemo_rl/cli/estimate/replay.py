"""Answering an operation on fake tensors from an earlier one with the same shapes, as each layer repeats the last.

torch's fake mode has such a cache too, but finding an entry there takes most of a simulation's time.
"""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

type _Maker = Callable[[Any], Any]  # from the operation's first argument to its result


class Replay:
    def __init__(self) -> None:
        self._mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._makers: dict[Hashable, _Maker] = {}

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        repeats = func.namespace == "aten" and torch.Tag.inplace_view not in func.tags and "out" not in kwargs
        key = (func, _described(args), _described([*kwargs.items()])) if repeats else None
        if maker := self._makers.get(key):
            return maker(args[0])
        with self._mode:
            result = func(*args, **kwargs)
        if repeats and args and (func.is_view or result is None or result is args[0] or not func._schema.is_mutable):
            self._makers[key] = self._maker(result, args[0])
        return result

    def _maker(self, result: Any, first: Any) -> _Maker:
        if result is first:
            return lambda own: own
        if isinstance(result, list | tuple):
            kind, parts = type(result), [self._maker(part, first) for part in result]
            return lambda own: kind(part(own) for part in parts)
        if not isinstance(result, Tensor):
            return lambda _: result
        is_view = isinstance(first, Tensor) and result.untyped_storage() is first.untyped_storage()
        size = None if is_view else result.untyped_storage().nbytes()
        place = result.storage_offset(), result.shape, result.stride()
        return partial(self._tensor, size, place, result.dtype, result.device)

    def _tensor(self, size: int | None, place: Any, dtype: torch.dtype, device: torch.device, first: Any) -> Tensor:
        storage = first.untyped_storage() if size is None else torch.UntypedStorage(size, device="meta")
        return FakeTensor(self._mode, torch.empty(0, dtype=dtype, device="meta").set_(storage, *place), device)


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, getattr(value, "fake_device", None)
    return tuple(map(_described, value)) if isinstance(value, list | tuple) else (type(value), value)
