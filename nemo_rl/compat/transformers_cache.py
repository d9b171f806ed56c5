"""Editing the KV cache of transformers 5.25, for `generation/general_decoder.py`.

transformers has no API to join caches, to copy one row, or to append without copying all earlier keys. These functions
work on the attributes of its cache layers. Keys and values are [rows, heads, tokens, head size].
"""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from torch import Tensor, cat
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

SPARE_TOKENS = 16  # a growing layer allocates room for this many more tokens at a time


class GrowingLayer(DynamicLayer):
    """A cache layer that appends in place. `DynamicLayer` copies all earlier keys and values for each new token.

    `keys` and `values` are views of the first tokens of larger buffers. Other code may replace the views, but two
    layers must not share a buffer.
    """

    keys: Tensor
    values: Tensor

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self.keys = _append(self.keys, key_states)
        self.values = _append(self.values, value_states)
        return self.keys, self.values

    def reorder_cache(self, beam_idx: Tensor) -> None:
        length = self.keys.shape[2]
        self.keys = _buffer_of(self.keys).index_select(0, beam_idx)[:, :, :length]
        self.values = _buffer_of(self.values).index_select(0, beam_idx)[:, :, :length]


def grow_in_place(cache: Any) -> None:
    """Turn each plain attention layer of `cache`, which may be None, into a `GrowingLayer`."""
    for layer in getattr(cache, "layers", ()):
        if type(layer) is DynamicLayer and layer.keys is not None and layer.keys.ndim == 4:
            layer.__class__ = GrowingLayer


def tensors(cache: Any) -> list[Tensor]:
    """All tensors of a cache. Recurrent layers hold theirs in dicts."""
    found = []
    for layer in cache.layers:
        for attribute in vars(layer).values():
            values = attribute.values() if isinstance(attribute, dict) else [attribute]
            found += [value for value in values if isinstance(value, Tensor)]
    return found


def copy_rows(cache: Any, rows: Tensor) -> Any:
    """A new cache with these rows. `cache` stays as it is."""
    # Reordering makes new tensors, so the memo keeps `deepcopy` from copying the old ones.
    copied = deepcopy(cache, memo={id(tensor): tensor for tensor in tensors(cache)})
    copied.reorder_cache(rows)
    return copied


def holds_all_tokens(cache: Any, width: int) -> bool:
    """Whether every layer has the keys of all `width` tokens. A sliding window keeps only the last ones."""
    return all(layer.keys.shape[2] == width for layer in cache.layers)


def bytes_per_token(cache: Any) -> int:
    """The bytes of one token's keys and values in one row, over all layers."""
    return sum(layer.keys[0, :, 0].nbytes + layer.values[0, :, 0].nbytes for layer in cache.layers)


def drop_last_tokens(cache: Any, count: int) -> None:
    """Remove the last `count` tokens from every row, in place. `count` must be above 0."""
    for layer in cache.layers:
        layer.keys = layer.keys[:, :, :-count]
        layer.values = layer.values[:, :, :-count]
        if layer.is_sliding:
            layer.cumulative_length -= count


def free(cache: Any) -> None:
    """Drop the cache's layers, so that their memory can be freed while the cache is still referenced."""
    cache.layers.clear()


def join(caches: Sequence[Any], width: int) -> Any:
    """Stack the rows of all caches in the first cache, and return it.

    Each row is padded or cut on the left to `width` tokens.
    """
    for layers in zip(*(cache.layers for cache in caches), strict=True):
        joined = layers[0]
        if type(joined) not in (DynamicLayer, GrowingLayer, DynamicSlidingWindowLayer):
            raise TypeError(f"cannot join a {type(joined).__name__}")
        kept = min(width, joined.sliding_window - 1) if joined.is_sliding else width
        joined.keys = cat([_align_right(layer.keys, kept) for layer in layers])
        joined.values = cat([_align_right(layer.values, kept) for layer in layers])
        if joined.is_sliding:
            joined.cumulative_length = width
    return caches[0]


def _align_right(states: Tensor, width: int) -> Tensor:
    return pad(states, (0, 0, width - states.shape[2], 0))


def _buffer_of(states: Tensor) -> Tensor:
    """The buffer whose first tokens `states` views, or `states` itself if there is no such buffer."""
    rows, heads, length, size = states.shape
    capacity = states.untyped_storage().nbytes() // max(1, rows * heads * size * states.element_size())
    buffer_strides = (heads * capacity * size, capacity * size, size, 1)
    if capacity > length and states.stride() == buffer_strides and not states.storage_offset():
        return states.as_strided((rows, heads, capacity, size), buffer_strides)
    return states


def _append(states: Tensor, new: Tensor) -> Tensor:
    start = states.shape[2]
    end = start + new.shape[2]
    buffer = _buffer_of(states)
    if buffer.shape[2] < end:
        buffer = pad(states, (0, 0, 0, end + SPARE_TOKENS - start))
    buffer[:, :, start:end] = new
    return buffer[:, :, :end]
