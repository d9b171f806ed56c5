"""torch's variable-length FlashAttention, with one signature for torch 2.11 to 2.14. `nn/flash.py` calls it.

- torch 2.14 lets several query heads share a key head if it is given `enable_gqa=True`. torch 2.11 has no such
  argument and documents only equal numbers of heads, so there the key and value heads are repeated.
- No version has a public backward that takes a log-sum-exp from its caller, which attention sinks need. So we call
  the private operator `torch_attn::_varlen_attn_backward`.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

HAS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters

CAUSAL = (-1, 0)  # the `window_size` of causal attention without a sliding window


class Bounds(NamedTuple):
    """Where the segments of a packed microbatch start and end. The fields are in FlashAttention's argument order."""

    query_offsets: Tensor  # [segments + 1], int32
    key_offsets: Tensor  # [segments + 1], int32
    max_query_length: int
    max_key_length: int


def with_supported_heads(states: Tensor, query_heads: int) -> Tensor:
    """Return keys or values, [rows, kv heads, dim], with a number of heads that the two functions below take."""
    if HAS_GQA:
        return states
    return states.repeat_interleave(query_heads // states.shape[1], 1)


def varlen_forward(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, scale: float, window_size: tuple[int, int]
) -> tuple[Tensor, Tensor]:
    """Return the output, [rows, heads, dim], and the log-sum-exp of each query's scores, [heads, rows].

    Autograd differentiates the output, but ignores the gradient of the log-sum-exp.
    """
    gqa_argument: dict[str, Any] = {"enable_gqa": True} if HAS_GQA else {}
    output, logsumexp = varlen_attn(
        query,
        key,
        value,
        *bounds,
        return_aux=AuxRequest(lse=True),
        scale=scale,
        window_size=window_size,
        **gqa_argument,
    )
    return output, logsumexp


def varlen_backward(
    output_gradient: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    output: Tensor,
    logsumexp: Tensor,
    bounds: Bounds,
    scale: float,
    window_size: tuple[int, int],
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the gradients of query, key and value. The kernel rebuilds the softmax from `output` and `logsumexp`."""
    is_causal = window_size == CAUSAL
    dropout_rng_state = torch.zeros(2, dtype=torch.uint64, device=query.device)  # not read, as there is no dropout
    return torch.ops.torch_attn._varlen_attn_backward(
        output_gradient.contiguous(),
        query,
        key,
        value,
        output,
        logsumexp,
        *bounds,
        is_causal,
        dropout_rng_state,
        scale,
        list(window_size),
    )
