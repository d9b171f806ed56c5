"""Fused GPU kernels for the operators of `plain.py`, which documents their arguments. Each reads its inputs once.

RMSNorm, RoPE and the gated activations are liger-kernel's. The log-softmax is written here, in Triton. Importing this
file imports Triton, so `table.py` does that only on a GPU.

The backward of a gated activation or of the log-softmax overwrites its inputs, so nothing else may still need them.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction, LigerSiLUMulFunction
from torch import Tensor

# The log-softmax kernels work on this many logits of a row at a time, with this many warps.
LOG_SOFTMAX_BLOCK = 8192
LOG_SOFTMAX_WARPS = 16


def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    casting_mode = "gemma" if offset else "llama"  # so that it rounds where transformers does
    in_place = False  # a residual connection may share the incoming gradient
    return LigerRMSNormFunction.apply(states, weight, eps, offset, casting_mode, in_place)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    rotary_dim = cos.shape[1]
    rows_axis = 1
    return LigerStridedRopeFunction.apply(query, key, cos, sin, rotary_dim, rows_axis)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return LigerSiLUMulFunction.apply(gate, up)


def joined_swiglu(gate_and_up: Tensor) -> Tensor:
    matrix = gate_and_up.flatten(0, -2)  # with more axes, liger-kernel 0.8.7 returns a gradient of the wrong shape
    in_place = True
    return LigerFusedGateUpSiLUMulFunction.apply(matrix, in_place).unflatten(0, gate_and_up.shape[:-1])


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return LigerGELUMulFunction.apply(gate, up)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == total.dtype:
        return total.addmm_(left, right)
    return torch.addmm(total, left, right, total.dtype, out=total)  # cuBLAS adds without rounding the product


def log_softmax(
    logits: Tensor, rows: Tensor, labels: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Unlike `plain.log_softmax`, this needs logits that are finite, and contiguous within each row.

    No library's cross-entropy kernel would do: those take one label per row, and the last row of a shared prefix has
    one label for each sequence that continues it.
    """
    return _LogSoftmax.apply(logits, rows, labels, temperature, with_entropy)


class _LogSoftmax(torch.autograd.Function):
    """Forward reads the logits once, and backward overwrites them with their gradient.

    Here and in the kernels, a row's *total* is `logsumexp(logits / temperature)`.
    """

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, labels: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        row_count, vocab_size = logits.shape
        totals = logits.new_zeros(row_count, dtype=torch.float32)
        entropies = torch.zeros_like(totals)
        scale = 1 / temperature
        ctx.kernel_settings = {
            "row_stride": logits.stride(0),
            "vocab_size": vocab_size,
            "scale": scale,
            "with_entropy": with_entropy,
            "block": LOG_SOFTMAX_BLOCK,
            "num_warps": LOG_SOFTMAX_WARPS,
        }
        _log_softmax_forward[(row_count,)](logits, totals, entropies, **ctx.kernel_settings)
        ctx.save_for_backward(logits, totals, entropies, rows, labels)
        logprobs = logits[rows, labels].float() * scale - totals[rows]
        return logprobs, totals, entropies

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None, None, None]:
        logprob_gradients, total_gradients, entropy_gradients = output_gradients
        logits, totals, entropies, rows, labels = ctx.saved_tensors
        row_count, vocab_size = logits.shape
        # Row r has the targets from `target_offsets[r]` up to `target_offsets[r + 1]`.
        target_offsets = torch.searchsorted(rows, torch.arange(row_count + 1, device=rows.device))
        grid = (row_count, triton.cdiv(vocab_size, LOG_SOFTMAX_BLOCK))
        _log_softmax_backward[grid](
            logits,
            totals,
            entropies,
            target_offsets,
            labels,
            logprob_gradients.contiguous(),
            total_gradients.contiguous(),
            entropy_gradients.contiguous(),
            **ctx.kernel_settings,
        )
        torch.autograd.graph.increment_version(logits)  # so that autograd refuses any later use of the logits
        return logits, None, None, None, None


@triton.jit
def _log_softmax_forward(
    logits: tl.tensor,
    totals: tl.tensor,
    entropies: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.constexpr,
    scale: tl.tensor,
    with_entropy: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Write the total and the entropy of one row, by an online softmax over its blocks."""
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    # Over the scaled logits z that have been read so far:
    maximum = tl.load(logits).to(tl.float32) * scale
    exp_sum = 0.0  # the sum of exp(z - maximum)
    weighted_sum = 0.0  # the sum of exp(z - maximum) * (z - maximum)
    for start in range(0, vocab_size, block):
        columns = start + tl.arange(0, block)
        in_bounds = columns < vocab_size
        scaled_logits = tl.load(logits + columns, in_bounds, 0.0).to(tl.float32) * scale
        scaled_logits = tl.where(in_bounds, scaled_logits, maximum)
        new_maximum = tl.maximum(maximum, tl.max(scaled_logits, 0))
        rescale = tl.exp(maximum - new_maximum)
        exps = tl.where(in_bounds, tl.exp(scaled_logits - new_maximum), 0.0)
        if with_entropy:
            earlier_blocks = rescale * (weighted_sum + (maximum - new_maximum) * exp_sum)
            weighted_sum = earlier_blocks + tl.sum(exps * (scaled_logits - new_maximum), 0)
        exp_sum = rescale * exp_sum + tl.sum(exps, 0)
        maximum = new_maximum
    tl.store(totals + row, maximum + tl.log(exp_sum))
    if with_entropy:
        tl.store(entropies + row, tl.log(exp_sum) - weighted_sum / exp_sum)


@triton.jit
def _log_softmax_backward(
    logits: tl.tensor,
    totals: tl.tensor,
    entropies: tl.tensor,
    target_offsets: tl.tensor,
    labels: tl.tensor,
    logprob_gradients: tl.tensor,
    total_gradients: tl.tensor,
    entropy_gradients: tl.tensor,
    row_stride: tl.tensor,
    vocab_size: tl.constexpr,
    scale: tl.tensor,
    with_entropy: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Overwrite one block of one row's logits with their gradient: scale * (label_terms + softmax_factor * softmax)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * block + tl.arange(0, block)
    in_bounds = columns < vocab_size
    logits += row * row_stride
    scaled_logits = tl.load(logits + columns, in_bounds, 0.0).to(tl.float32) * scale
    logprobs = tl.where(in_bounds, scaled_logits - tl.load(totals + row), 0.0)

    # The labels' terms are added in this kernel, in float32: for a likely token they nearly cancel the softmax's term.
    label_terms = tl.zeros([block], tl.float32)
    softmax_factor = tl.load(total_gradients + row)
    target = tl.load(target_offsets + row)
    end = tl.load(target_offsets + row + 1)
    while target < end:
        gradient = tl.load(logprob_gradients + target)
        label_terms += tl.where(columns == tl.load(labels + target), gradient, 0.0)
        softmax_factor -= gradient
        target += 1
    if with_entropy:
        softmax_factor -= tl.load(entropy_gradients + row) * (logprobs + tl.load(entropies + row))
    tl.store(logits + columns, (label_terms + softmax_factor * tl.exp(logprobs)) * scale, in_bounds)
