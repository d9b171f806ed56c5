"""A layer of the cache that takes new keys in place. transformers' own copies all earlier ones for each token."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer

ROOM = 16  # tokens


def let_grow(cache: Any) -> None:
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.keys is not None and layer.keys.ndim == 4:
            layer.__class__ = GrowingLayer


class GrowingLayer(DynamicLayer):
    """Its keys and values are the first tokens of larger tensors. Others may replace them, but may not share them."""

    keys: Tensor
    values: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = _appended(self.keys, key_states), _appended(self.values, value_states)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.keys.shape[2]
        self.keys, self.values = (
            _with_room(own).index_select(0, beam_idx)[:, :, :length] for own in (self.keys, self.values)
        )


def _with_room(states: Tensor) -> Tensor:
    """The tensor whose first tokens these are, or else they themselves."""
    rows, heads, length, width = states.shape
    room = states.untyped_storage().nbytes() // max(1, rows * heads * width * states.element_size())
    if room > length and states.stride() == (heads * room * width, room * width, width, 1):
        return states if states.storage_offset() else states.as_strided((rows, heads, room, width), states.stride())
    return states


def _appended(states: Tensor, new: Tensor) -> Tensor:
    start, end = states.shape[2], states.shape[2] + new.shape[2]
    if (whole := _with_room(states)).shape[2] < end:
        whole = pad(states, (0, 0, 0, end + ROOM - start))
    whole[:, :, start:end] = new
    return whole[:, :, :end]
