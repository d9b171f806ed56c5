"""The head's log-softmax in Triton. Forward reads the logits once, and backward overwrites them with their gradient.

The libraries' cross-entropy kernels take one label for each row. The last row of a shared prefix has several.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK, WARPS = 8192, 16


class LogSoftmax(torch.autograd.Function):
    """As `plain.log_softmax`. The logits must be finite, and adjacent within a row."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Tensor, labels: Tensor, temperature: float, with_entropy: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        count, width = logits.shape
        totals, entropies = (logits.new_zeros(count, dtype=torch.float32) for _ in range(2))
        ctx.settings = logits.stride(0), width, 1 / temperature, with_entropy, BLOCK
        _log_softmax_forward[(count,)](logits, totals, entropies, *ctx.settings, num_warps=WARPS)
        ctx.save_for_backward(logits, totals, entropies, rows, labels)
        return logits[rows, labels].float() * (1 / temperature) - totals[rows], totals, entropies

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor, None, None, None, None]:
        logits, totals, entropies, rows, labels = ctx.saved_tensors
        count, width = logits.shape
        offsets = torch.searchsorted(rows, torch.arange(count + 1, device=rows.device))
        tensors = logits, totals, entropies, offsets, labels, *(gradient.contiguous() for gradient in incoming)
        _log_softmax_backward[(count, triton.cdiv(width, BLOCK))](*tensors, *ctx.settings, num_warps=WARPS)
        torch.autograd.graph.increment_version(logits)  # so that torch refuses any later use of them
        return logits, None, None, None, None


@triton.jit
def _log_softmax_forward(
    logits: tl.tensor, totals: tl.tensor, entropies: tl.tensor,
    stride: tl.tensor, width: tl.constexpr, scale: tl.tensor, with_entropy: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * stride
    # With z the values so far: their maximum, the sum of exp(z - top), and the sum of exp(z - top) * (z - top).
    top, mass, moment = tl.load(logits).to(tl.float32) * scale, 0.0, 0.0
    for start in range(0, width, block):
        columns = start + tl.arange(0, block)
        inside = columns < width
        values = tl.where(inside, tl.load(logits + columns, inside, 0.0).to(tl.float32) * scale, top)
        higher = tl.maximum(top, tl.max(values, 0))
        shrink, terms = tl.exp(top - higher), tl.where(inside, tl.exp(values - higher), 0.0)
        if with_entropy:
            moment = shrink * (moment + (top - higher) * mass) + tl.sum(terms * (values - higher), 0)
        top, mass = higher, shrink * mass + tl.sum(terms, 0)
    tl.store(totals + row, top + tl.log(mass))
    if with_entropy:
        tl.store(entropies + row, tl.log(mass) - moment / mass)


@triton.jit
def _log_softmax_backward(
    logits: tl.tensor, totals: tl.tensor, entropies: tl.tensor, offsets: tl.tensor, labels: tl.tensor,
    logprob_gradients: tl.tensor, total_gradients: tl.tensor, entropy_gradients: tl.tensor,
    stride: tl.tensor, width: tl.constexpr, scale: tl.tensor, with_entropy: tl.constexpr, block: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    logits += row * stride
    inside, total = columns < width, tl.load(totals + row)
    logprobs = tl.where(inside, tl.load(logits + columns, inside, 0.0).to(tl.float32) * scale - total, 0.0)
    # A label's own term is added here, in float32: for a likely token it nearly cancels the softmax's.
    at_labels, factor = tl.zeros([block], tl.float32), tl.load(total_gradients + row)
    target, end = tl.load(offsets + row), tl.load(offsets + row + 1)
    while target < end:
        gradient = tl.load(logprob_gradients + target)
        at_labels += tl.where(columns == tl.load(labels + target), gradient, 0.0)
        factor -= gradient
        target += 1
    if with_entropy:
        factor -= tl.load(entropy_gradients + row) * (logprobs + tl.load(entropies + row))
    tl.store(logits + columns, (at_labels + factor * tl.exp(logprobs)) * scale, inside)
