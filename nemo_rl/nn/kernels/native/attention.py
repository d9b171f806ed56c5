"""The attention of `packed_attention.c` as a differentiable operator, for `nn/attention.py`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_rl.nn.kernels.native.library import call, require_shapes
from nemo_rl.packing.segments import Segments

HEAD_DIMS = (64, 128, 192, 256)  # a multiple of its vectors, and small enough for its blocks to lie on the stack


def supports(query: Tensor, value: Tensor, soft_cap: float | None, has_sinks: bool) -> bool:
    """Whether `attention` can compute this call."""
    is_plain = not soft_cap and not has_sinks and query.shape[-1] == value.shape[-1]
    return is_plain and query.is_cpu and query.dtype == torch.float32 and query.shape[-1] in HEAD_DIMS


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: None,
    segments: Segments,
    scale: float,
    window: int | None,
    soft_cap: None,
) -> Tensor:
    """The arguments are those of `flash.flash_attention`."""
    heads = query.shape[1]
    has_all_rows = len(query) == sum(segments.query_lengths) and len(key) == sum(segments.key_lengths)
    has_fitting_heads = key.shape == value.shape and key.shape[2] == query.shape[2] and heads % key.shape[1] == 0
    require_shapes(has_all_rows and has_fitting_heads, query, key, value)
    # Each thread takes a key head of a segment at a time. If those are too few, every query head gets a copy.
    if len(segments.key_lengths) * key.shape[1] < 2 * torch.get_num_threads():
        key = key.repeat_interleave(heads // key.shape[1], 1)
        value = value.repeat_interleave(heads // value.shape[1], 1)
    window = window or max(segments.key_lengths)
    return _Attention.apply(query.contiguous(), key.contiguous(), value.contiguous(), segments, window, float(scale))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, window: int, scale: float
    ) -> Tensor:
        rows, heads, dim = query.shape
        offsets = segments.query_offsets.long(), segments.key_offsets.long()
        ctx.settings = *offsets, len(segments.key_lengths), heads, key.shape[1], dim, window, scale
        output = query.new_empty(query.shape)
        logsumexps = query.new_empty(rows, heads)
        call("packed_attention", output, logsumexps, query, key, value, *ctx.settings)
        ctx.save_for_backward(output, logsumexps, query, key, value)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        _, _, query, key, value = saved
        gradients = query.new_empty(query.shape), key.new_zeros(key.shape), value.new_zeros(value.shape)
        call("packed_attention_backward", *gradients, gradient.contiguous(), *saved, *ctx.settings)
        return *gradients, None, None, None
