"""Causal attention over the segments of a packed microbatch."""

import inspect
from collections.abc import Callable
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention

from nemo_rl.nn import flash
from nemo_rl.nn.collectives import RankGroup, all_gather
from nemo_rl.nn.kernels import check
from nemo_rl.packing.segments import Segments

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
    sinks: Tensor | None = None,  # [heads]: the score of one more key, which every row sees and whose value is zero
) -> Tensor:  # [rows, heads, value dim]
    """Let each row attend to itself and the earlier tokens of its sequence, at most `window` in all.

    The other ranks of a `context` group have the microbatch's other rows.
    """
    if context is not None:
        key, value = all_gather(torch.cat([key, value], -1), context).split([key.shape[-1], value.shape[-1]], -1)
    if segments.key_rows is not None:
        key, value = key.index_select(0, segments.key_rows), value.index_select(0, segments.key_rows)
    if window is not None and window >= max(segments.key_lengths):
        window = None
    kernel = _flash if _flash_applies(query, value, soft_cap) and (sinks is None or not soft_cap) else _per_segment
    return kernel(query, key, value, sinks, segments, scale or query.shape[-1] ** -0.5, window, soft_cap)


def attention_fault(device: torch.device, dim: int = 128, sinks: bool = False) -> str | None:
    """Compare FlashAttention with plain torch on heads of `dim`, and segments of which one continues a prefix."""
    if not _flash_takes(dim):
        return None
    offsets = torch.tensor([[0, 150, 190], [0, 150, 300]], dtype=torch.int32)
    segments = Segments([150, 40], [150, 150], offsets[0], offsets[1], None).to(device)

    def arguments(with_sinks: bool, draw: check.Draw) -> tuple[Any, ...]:
        return draw(190, 4, dim), draw(300, 2, dim), draw(300, 2, dim), 3 + draw(4) if with_sinks else None

    for window, with_sinks in product((None, 20), (False, True)[: 1 + sinks]):
        settings: dict[str, Any] = {"segments": segments, "scale": dim**-0.5, "window": window, "soft_cap": None}
        kernel, twin = partial(_flash, **settings), partial(_per_segment, **settings)
        if fault := check.fault(kernel, twin, partial(arguments, with_sinks), device, torch.bfloat16):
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
    sinks: Tensor | None,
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
    if sinks is None and (soft_cap or flash.version() == 2) and (package := _flash_attn_package()):
        return package(
            query, key, value, *bounds, softmax_scale=scale, causal=True, window_size=reach,
            softcap=soft_cap or 0.0,
        )  # fmt: skip
    settings: dict[str, Any] = {"scale": scale, "window_size": reach}
    if _VARLEN_HAS_GQA:
        settings["enable_gqa"] = True
    else:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    if sinks is not None:
        return _FlashWithSinks.apply(query, key, value, sinks, bounds, settings)
    output = varlen_attn(query, key, value, *bounds, **settings)
    assert isinstance(output, Tensor)
    return output


class _FlashWithSinks(torch.autograd.Function):
    """A sink only adds to the softmax's denominator. torch's backward ignores the gradient of the log-sum-exp, but
    it rebuilds the softmax from that and the output, so it is right if it is given both with the sink counted in."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor, bounds: Any, settings: Any
    ) -> Tensor:
        output, plain = varlen_attn(query, key, value, *bounds, return_aux=AuxRequest(lse=True), **settings)
        total = torch.logaddexp(plain, sinks.float()[:, None])  # [heads, rows]
        output.mul_((plain - total).exp().T[..., None])
        ctx.save_for_backward(query, key, value, output, total, sinks)
        ctx.bounds, ctx.scale, ctx.reach = bounds, settings["scale"], settings["window_size"]
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, total, sinks = ctx.saved_tensors
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=query.device)
        settings = ctx.reach == (-1, 0), no_dropout, ctx.scale, list(ctx.reach)
        backward = torch.ops.torch_attn._varlen_attn_backward
        gradients = backward(gradient.contiguous(), query, key, value, output, total, *ctx.bounds, *settings)
        shares = (sinks.float()[:, None] - total).exp().T
        of_sinks = -(shares * (gradient * output).sum(-1, dtype=torch.float32)).sum(0)
        return *gradients, of_sinks, None, None


def _per_segment(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    segments: Segments,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    if query.is_cuda:  # of CUDA's kernels, only FlashAttention and the one that keeps all scores share key heads
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    # One split has one backward; a slice per segment would each fill a whole tensor with zeros.
    queries = query.transpose(0, 1)[None].split(segments.query_lengths, 2)  # [1, heads, rows, dim]
    keys, values = (states.transpose(0, 1)[None].split(segments.key_lengths, 2) for states in (key, value))
    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        start = k.shape[2] - q.shape[2]  # the position of the first query
        if start == 0 and window is None and not soft_cap and sinks is None:
            outputs.append(scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True))
            continue
        for block in q.split(QUERY_BLOCK, 2):
            end = start + block.shape[2]
            first = 0 if window is None else max(0, start - window + 1)
            width = 1 << (end - first - 1).bit_length()
            mask = _mask(min(width, QUERY_BLOCK), width, window, q.dtype, q.device)[start - end :, first - end :]
            outputs.append(_masked(block, k[:, :, first:end], v[:, :, first:end], mask, scale, soft_cap, sinks))
            start = end
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


@lru_cache(maxsize=32)
def _mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A block's additive mask. A smaller block uses its bottom right corner, so all layers share a few masks."""
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    if window is not None:
        visible.triu_(keys - queries - window + 1)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _masked(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    if not soft_cap and sinks is None:
        mask = mask.clone() if mask.is_cuda else mask  # CUDA's kernels need it to start at an aligned address
        return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)
    k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
    scores = (q @ k.mT).float() * scale
    scores = (soft_cap * torch.tanh(scores / soft_cap) if soft_cap else scores) + mask
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(1, -1, q.shape[2], 1)], -1)
    return scores.softmax(-1)[..., : k.shape[2]].to(v.dtype) @ v
