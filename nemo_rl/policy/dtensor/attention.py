"""Our attention function as a transformers attention implementation."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from nemo_rl.nn.attention import attend
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.packing.layout import Segments

PACKED_ATTENTION = "nemo_rl_packed"


class UnknownAttention(Exception):
    """The model asks for something that `attend` does not do."""


@dataclass(frozen=True)
class _LocalMask:
    size: int


def _describe_mask(*, local_size: int | None = None, **_: Any) -> _LocalMask | None:
    """Stand in for transformers' mask builder: build none, and only tell each layer the size of its window."""
    return None if local_size is None else _LocalMask(local_size)


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, rows, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    packed_segments: Segments | None = None,
    context_group: RankGroup = None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    position_ids: Tensor | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    # These variants may only show beyond the length of the self-check's probe, so they are refused by name.
    if packed_segments is None:
        raise UnknownAttention("its layers do not pass segment boundaries on")
    if unknown := [name for name, extra in extras.items() if isinstance(extra, Tensor)]:
        raise UnknownAttention(f"its attention takes {', '.join(unknown)}")
    expected = None if sliding_window is None else _LocalMask(sliding_window)
    if isinstance(attention_mask, Tensor) or attention_mask != expected:
        raise UnknownAttention("its attention mask is neither causal nor a declared sliding window")
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attend(query, key, value, packed_segments, scaling, sliding_window, softcap, context_group)[None], None


AttentionInterface.register(PACKED_ATTENTION, _attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _describe_mask)
