"""Causal attention over a packed microbatch. Every attention layer of both policy workers calls `attend`.

Such a microbatch (a *pack*) has one row per token, and one *segment* per sequence (see `packing/segments.py`). A
segment's queries are the rows that it does not share with an earlier sequence. Its keys are all tokens of its sequence,
shared or not.

In 16 bits on a GPU, one FlashAttention call computes all segments (see `flash.py`). In float32 on a CPU, so does one
call of a native kernel (see `kernels/native`). Everywhere else, this file computes them one by one with torch's
`scaled_dot_product_attention` (SDPA).
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from nemo_rl.nn import flash
from nemo_rl.nn.collectives import RankGroup, all_gather
from nemo_rl.nn.kernels import check
from nemo_rl.nn.kernels.native import attention as native_attention
from nemo_rl.packing.segments import ImageBlock, Segments

# Where SDPA needs a mask, it takes this many queries at a time, so that no mask grows quadratically.
QUERY_BLOCK = 512


@torch.compiler.disable  # it reads the lengths of the segments, which no compiled graph may depend on
def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    context: RankGroup = None,
    sinks: Tensor | None = None,
    fused: bool = False,
    image_blocks: Sequence[ImageBlock] = (),
) -> Tensor:
    """Let each row attend to itself and to the earlier tokens of its sequence.

    Args:
        query: [rows, heads, dim].
        key: [rows, kv heads, dim].
        value: [rows, kv heads, value dim].
        segments: Which rows belong to which sequence.
        scale: The factor of the scores. The default is 1 / sqrt(dim).
        window: The most tokens that a row sees, counting itself. None means no sliding window.
        soft_cap: If given, a score becomes `soft_cap * tanh(score / soft_cap)`.
        context: The context-parallel group, whose other ranks hold the microbatch's other rows.
        sinks: [heads]. The score of one extra key, which every row sees and whose value is zero.
        fused: Whether the fused kernels are in use. On a CPU, the native kernel is one of them.
        image_blocks: Runs of rows that also attend to the later rows of their run.

    Returns:
        [rows, heads, value dim].
    """
    if context is not None:
        keys_and_values = all_gather(torch.cat([key, value], -1), context)
        key, value = keys_and_values.split([key.shape[-1], value.shape[-1]], -1)
    scale = scale or query.shape[-1] ** -0.5
    by_image = _attend_within_images(query, key, value, image_blocks, scale, window, soft_cap, sinks)
    if segments.key_rows is not None:  # repeat each shared prefix for every segment that continues it
        key = key.index_select(0, segments.key_rows)
        value = value.index_select(0, segments.key_rows)
    if window is not None and window >= max(segments.key_lengths):
        window = None

    value_dim = value.shape[-1]
    if value_dim < key.shape[-1] and flash.supports(query, key, soft_cap, has_sinks=sinks is not None):
        value = pad(value, (0, key.shape[-1] - value_dim))  # FlashAttention takes one head size, and MLA has two

    kernel: Callable[..., Tensor] = sdpa_attention
    if flash.supports(query, value, soft_cap, has_sinks=sinks is not None):
        kernel = flash.flash_attention
    elif fused and native_attention.supports(query, value, soft_cap, has_sinks=sinks is not None):
        kernel = native_attention.attention
    output = kernel(query, key, value, sinks, segments, scale=scale, window=window, soft_cap=soft_cap)
    if output.shape[-1] > value_dim:
        output = output[..., :value_dim]
    if not image_blocks:
        return output
    return output.index_copy(0, torch.cat([block.queries for block in image_blocks]), torch.cat(by_image))


def _attend_within_images(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    blocks: Sequence[ImageBlock],
    scale: float,
    window: int | None,
    soft_cap: float | None,
    sinks: Tensor | None,
) -> list[Tensor]:
    """The outputs of each block's rows, which see all keys up to the block's end. A window hides only earlier keys."""
    if not blocks:
        return []
    query_rows = [block.queries for block in blocks]
    key_rows = [block.keys for block in blocks]
    queries = _split_segments(query[torch.cat(query_rows)], list(map(len, query_rows)))
    keys, values = (
        _split_segments(_repeat_heads(states[torch.cat(key_rows)], query.shape[1]), list(map(len, key_rows)))
        for states in (key, value)
    )
    outputs = []
    for block, q, k, v in zip(blocks, queries, keys, values, strict=True):
        mask = q.new_zeros(len(block.queries), len(block.keys))
        if window is not None:
            distances = block.positions[:, None] - torch.arange(len(block.keys), device=q.device)
            mask.masked_fill_(distances >= window, -torch.inf)
        outputs.append(_masked_attention(q, k, v, mask, scale, soft_cap, sinks)[0].transpose(0, 1))
    return outputs


def attention_fault(device: torch.device, head_dim: int = 128, sinks: bool = False, native: bool = False) -> str | None:
    """Compare FlashAttention with SDPA on a small pack, in value and gradient, with and without a window.

    Args:
        device: The device to run on.
        head_dim: The model's head size. Nothing is checked for a size that the kernel is never given.
        sinks: Whether to check attention with sinks too.
        native: Check the CPU's native kernel instead.

    Returns:
        How the kernel fails or differs, or None if it does neither.
    """
    if not (head_dim in native_attention.HEAD_DIMS if native else flash.supports_head_dim(head_dim)):
        return None
    fast_attention: Callable[..., Tensor] = native_attention.attention if native else flash.flash_attention
    dtype = torch.float32 if native else torch.bfloat16
    # The second segment has more keys than queries, like a segment that continues a shared prefix.
    segments = Segments(
        query_lengths=[150, 40],
        key_lengths=[150, 150],
        query_offsets=torch.tensor([0, 150, 190], dtype=torch.int32),
        key_offsets=torch.tensor([0, 150, 300], dtype=torch.int32),
        key_rows=None,
    ).to(device)

    def make_arguments(with_sinks: bool, draw: check.Draw) -> tuple[Tensor | None, ...]:
        query = draw(190, 4, head_dim)
        key = draw(300, 2, head_dim)
        value = draw(300, 2, head_dim)
        sink_scores = 3 + draw(4) if with_sinks else None
        return query, key, value, sink_scores

    scale = head_dim**-0.5
    sink_cases = [False, True] if sinks else [False]
    for window, with_sinks in product([None, 20], sink_cases):
        kernel = partial(fast_attention, segments=segments, scale=scale, window=window, soft_cap=None)
        reference = partial(sdpa_attention, segments=segments, scale=scale, window=window, soft_cap=None)
        fault = check.fault(kernel, reference, partial(make_arguments, with_sinks), device, dtype)
        if fault:
            return fault
    return None


def sdpa_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sinks: Tensor | None,
    segments: Segments,
    scale: float,
    window: int | None,
    soft_cap: float | None,
) -> Tensor:
    """Compute attention one segment at a time, on any device. The arguments are those of `flash.flash_attention`."""
    # On CUDA, only two SDPA kernels take grouped key heads: flash, and the math kernel, which stores all scores.
    if query.is_cuda:
        key = _repeat_heads(key, query.shape[1])
        value = _repeat_heads(value, query.shape[1])
    queries = _split_segments(query, segments.query_lengths)
    keys = _split_segments(key, segments.key_lengths)
    values = _split_segments(value, segments.key_lengths)

    outputs = []
    for q, k, v in zip(queries, keys, values, strict=True):
        start = k.shape[2] - q.shape[2]  # the position of the first query in its sequence
        if start == 0 and window is None and not soft_cap and sinks is None:
            outputs.append(scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, enable_gqa=True))
            continue
        for query_block in q.split(QUERY_BLOCK, 2):
            end = start + query_block.shape[2]
            first_key = 0 if window is None else max(0, start - window + 1)
            mask = _block_mask(end - start, end - first_key, window, q.dtype, q.device)
            visible_keys = k[:, :, first_key:end]
            visible_values = v[:, :, first_key:end]
            outputs.append(_masked_attention(query_block, visible_keys, visible_values, mask, scale, soft_cap, sinks))
            start = end
    return torch.cat([output[0].transpose(0, 1) for output in outputs])


def _repeat_heads(states: Tensor, heads: int) -> Tensor:
    """Repeat each key or value head, on axis 1, so that there is one for each of `heads` query heads."""
    return states.repeat_interleave(heads // states.shape[1], 1)


def _split_segments(states: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
    """Split [rows, heads, dim] into one [1, heads, length, dim] for each segment."""
    # One split has one backward. With a slice per segment, each backward would fill a whole tensor with zeros.
    return states.transpose(0, 1)[None].split(lengths, 2)


def _block_mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    """The additive causal mask, [queries, keys], of a block whose last query is at the position of its last key."""
    # It is the bottom right corner of a mask whose size is a power of two, so all layers share a few cached masks.
    rounded_keys = 1 << (keys - 1).bit_length()
    mask = _cached_mask(min(rounded_keys, QUERY_BLOCK), rounded_keys, window, dtype, device)
    return mask[-queries:, -keys:]


@lru_cache(maxsize=32)
def _cached_mask(queries: int, keys: int, window: int | None, dtype: torch.dtype, device: torch.device) -> Tensor:
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    if window is not None:
        visible.triu_(keys - queries - window + 1)
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def _masked_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, soft_cap: float | None, sinks: Tensor | None
) -> Tensor:
    """Attention of one block of queries under an additive mask. `q`, `k` and `v` are [1, heads, length, dim]."""
    if not soft_cap and sinks is None:
        if mask.is_cuda:  # CUDA's kernels need the mask to start at an aligned address
            mask = mask.clone()
        return scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scale, enable_gqa=True)

    # SDPA has neither a soft cap nor sinks, so the scores are computed here.
    _, heads, query_count, _ = q.shape
    k = _repeat_heads(k, heads)
    v = _repeat_heads(v, heads)
    scores = (q @ k.mT).float() * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    scores = scores + mask
    if sinks is not None:
        sink_scores = sinks.float()[:, None, None].expand(1, heads, query_count, 1)
        scores = torch.cat([scores, sink_scores], -1)
    probabilities = scores.softmax(-1)[..., : k.shape[2]]  # without the sink's column, since its value is zero
    return probabilities.to(v.dtype) @ v
