"""Attention of one new token in each row to its slots of the store, as a Triton kernel.

It reads the rows' lengths on the GPU, so one CUDA graph serves rows of any length.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

KEY_BLOCK = 64  # the kernel takes this many keys at a time
LEAST_BLOCK = 16  # Triton's matrix product takes no smaller side


def attend(query: Tensor, keys: Tensor, values: Tensor, key_slots: Tensor, key_offsets: Tensor, scale: float) -> Tensor:
    """Let row r attend to the slots `key_slots[key_offsets[r] : key_offsets[r + 1]]`. A row without any gets zeros.

    Args:
        query: [rows, heads, dim], which is the shape of the result too.
        keys: [slots, kv heads, dim], contiguous. So is `values`.
    """
    rows, heads, dim = query.shape
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    query = query.contiguous()
    output = torch.empty_like(query)
    _attend_to_slots[(rows, kv_heads)](
        output,
        query,
        keys,
        values,
        key_slots,
        key_offsets,
        scale,
        kv_heads=kv_heads,
        group=group,
        dim=dim,
        group_block=max(LEAST_BLOCK, triton.next_power_of_2(group)),
        dim_block=max(LEAST_BLOCK, triton.next_power_of_2(dim)),
        key_block=KEY_BLOCK,
        num_stages=2,  # more would not fit a smaller GPU's shared memory in float32
    )
    return output


@triton.jit
def _attend_to_slots(
    output: tl.tensor,
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    key_slots: tl.tensor,
    key_offsets: tl.tensor,
    scale: tl.tensor,
    kv_heads: tl.constexpr,
    group: tl.constexpr,
    dim: tl.constexpr,
    group_block: tl.constexpr,
    dim_block: tl.constexpr,
    key_block: tl.constexpr,
) -> None:
    """Compute the queries of one row that share one key head, by an online softmax over blocks of keys."""
    row = tl.program_id(0)
    kv_head = tl.program_id(1)
    heads = tl.arange(0, group_block)
    columns = tl.arange(0, dim_block)
    query_places = ((row * kv_heads + kv_head) * group + heads[:, None]) * dim + columns[None, :]
    is_query = (heads[:, None] < group) & (columns[None, :] < dim)
    queries = tl.load(query + query_places, is_query, 0.0)

    # Over the keys that have been read so far, for each query:
    maxima = tl.full([group_block], float("-inf"), tl.float32)
    sums = tl.zeros([group_block], tl.float32)  # of exp(score - maximum)
    weighted_values = tl.zeros([group_block, dim_block], tl.float32)
    end = tl.load(key_offsets + row + 1)
    for start in range(tl.load(key_offsets + row), end, key_block):
        indices = start + tl.arange(0, key_block)
        is_key = indices < end
        slots = tl.load(key_slots + indices, is_key, 0)
        places = (slots[:, None] * kv_heads + kv_head) * dim + columns[None, :]
        is_stored = is_key[:, None] & (columns[None, :] < dim)
        block_keys = tl.load(keys + places, is_stored, 0.0)
        block_values = tl.load(values + places, is_stored, 0.0)

        # "ieee" keeps float32 from being rounded to TF32.
        scores = tl.dot(queries, tl.trans(block_keys), input_precision="ieee") * scale
        scores = tl.where(is_key[None, :], scores, float("-inf"))
        new_maxima = tl.maximum(maxima, tl.max(scores, 1))
        kept = tl.exp(maxima - new_maxima)
        weights = tl.exp(scores - new_maxima[:, None])
        sums = kept * sums + tl.sum(weights, 1)
        added = tl.dot(weights.to(block_values.dtype), block_values, input_precision="ieee")
        weighted_values = kept[:, None] * weighted_values + added
        maxima = new_maxima
    tl.store(output + query_places, weighted_values / tl.where(sums == 0, 1.0, sums)[:, None], is_query)
