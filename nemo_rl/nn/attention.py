"""Causal attention over the segments of a packed microbatch."""

import inspect
from collections.abc import Callable
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from nemo_rl.nn import flash
from nemo_rl.nn.collectives import RankGroup, gather
from nemo_rl.nn.kernels import check
from nemo_rl.packing.layout import Segments

# Where SDPA needs a mask, it takes this many queries at a time, so that no mask grows quadratically.
QUERY_BLOCK = 512
# torch 2.11 lacks the argument, and gets key heads repeated instead.
_VARLEN_HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


@torch.compiler.disable  # it reads the lengths of the segments, which no compiled graph may depend on
def attend(
    query: Tensor,  # [rows, heads, dim]
    key: Tensor,  # [rows, kv heads, dim]
    value: Tensor,  # [rows, kv heads, value dim]
    segments: Segments,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    context: RankGroup = None,
) -> Tensor:  # [rows, heads, value dim]
    """Let each row attend to itself and the earlier tokens of its sequence, at most `window` in all.

    The other ranks of a `context` group have the microbatch's other rows.
    """
    if context is not None:
        key, value = gather(torch.cat([key, value], -1), context).split([key.shape[-1], value.shape[-1]], -1)
    if segments.key_rows is not None:
        key, value = key.index_select(0, segments.key_rows), value.index_select(0, segments.key_rows)
    if window is not None and window >= max(segments.key_lengths):
        window = None
    kernel = _flash if _flash_applies(query, value, soft_cap) else _per_segment
    return kernel(query, key, value, segments, scale or query.shape[-1] ** -0.5, window, soft_cap)


def attention_fault(device: torch.device, dim: int = 128) -> str | None:
    """Compare FlashAttention with plain torch on heads of `dim`, and segments of which one continues a prefix."""
    if not _flash_takes(dim):
        return None
    offsets = torch.tensor([[0, 150, 190], [0, 150, 300]], dtype=torch.int32)
    segments = Segments([150, 40], [150, 150], offsets[0], offsets[1], None).to(device)

    def arguments(draw: check.Draw) -> tuple[Tensor, ...]:
        return draw(190, 4, dim), draw(300, 2, dim), draw(300, 2, dim)

    for window in (None, 20):
        settings: dict[str, Any] = {"segments": segments, "scale": dim**-0.5, "window": window, "soft_cap": None}
        kernel, twin = partial(_flash, **settings), partial(_per_segment, **settings)
        if fault := check.fault(kernel, twin, arguments, device, torch.bfloat16):
            return fault
    return None


@cache
def _flash_attn_package() -> Callable[..., Tensor] | None:
    try:
        from flash_attn import flash_attn_varlen_func
    except ImportError:
        return None
    return flash_attn_varlen_func


def _flash_takes(dim: int) -> bool:
    return dim % 8 == 0 and dim <= 256


def _flash_applies(query: Tensor, value: Tensor, soft_cap: float | None) -> bool:
    dim = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and torch.cuda.get_device_capability(query.device)[0] >= 8
        and dim == value.shape[-1]
        and _flash_takes(dim)
        and (not soft_cap or _flash_attn_package() is not None)
    )


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    bounds = (
        segments.query_offsets,
        segments.key_offsets,
        max(segments.query_lengths),
        max(segments.key_lengths),
    )
    reach = (-1 if window is None else window - 1, 0)  # keys to the left and right of the query's own
    if (soft_cap or flash.version() == 2) and (package := _flash_attn_package()):
        return package(
            query, key, value, *bounds, softmax_scale=scale, causal=True, window_size=reach,
            softcap=soft_cap or 0.0,
        )  # fmt: skip
    if _VARLEN_HAS_GQA:
        output = varlen_attn(query, key, value, *bounds, scale=scale, window_size=reach, enable_gqa=True)
    else:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
        output = varlen_attn(query, key, value, *bounds, scale=scale, window_size=reach)
    assert isinstance(output, Tensor)
    return output


def _per_segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    # One split has one backward; a slice per segment would each fill a whole tensor with zeros.
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, 2)  # [1, heads, rows, dim]
    keys, values = (states.transpose(0, 1)[None].split(segments.key_lengths, 2) for states in (key, value))
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        start = k.shape[2] - q.shape[2]  # the position of the first query
        if start == 0 and window is None and not soft_cap:
            outputs.append(scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True))
            continue
        for block in q.split(QUERY_BLOCK, 2):
            end = start + block.shape[2]
            first = 0 if window is None else max(0, start - window + 1)
            width = 1 << (end - first - 1).bit_length()
            mask = _mask(min(width, QUERY_BLOCK), width, window, q.dtype, q.device)[start - end :, first - end :]
            outputs.append(_masked(block, k[:, :, first:end], v[:, :, first:end], mask, scale, soft_cap))
            start = end
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


@lru_cache(maxsize=32)
def _mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A block's additive mask. A smaller block uses its bottom right corner, so all layers share a few masks."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    if window is not None:
        visible.triu_(keys - queries - window + 1)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _masked(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, soft_cap: float | None) -> Tensor:
    if not soft_cap:
        mask = mask.clone() if mask.is_cuda else mask  # CUDA's kernels need it to start at an aligned address
        return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    scores = soft_cap * torch.tanh((q @ k.mT).float() * (scale / soft_cap))
    return (scores + mask).softmax(-1).to(v.dtype) @ v
