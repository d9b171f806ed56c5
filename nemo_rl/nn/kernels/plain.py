"""Each operator in plain torch. A CPU runs these, and the fused kernels are checked against them."""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise the last axis, and scale it by `offset + weight`."""
    return functional.rms_norm(states, weight.shape, weight + offset if offset else weight, eps)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate the first `width` values of each head, half against half.

    Query and key are [batch, rows, heads, dim]. `cos` and `sin` are [rows, width], and their halves are equal.
    """
    width = cos.shape[1]

    def rotated(states: Tensor) -> Tensor:
        if width < states.shape[-1]:
            return torch.cat([rotated(states[..., :width]), states[..., width:]], -1)
        first, second = states.chunk(2, -1)
        return states * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(query), rotated(key)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def joined_swiglu(gate_and_up: Tensor) -> Tensor:
    return swiglu(*gate_and_up.chunk(2, -1))


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.gelu(gate, approximate="tanh") * up


def log_softmax(
    logits: Tensor, rows: Tensor, labels: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Return, in float32, the logprob of each target, and the log-sum-exp and the entropy (or zero) of each row.

    Target i is column `labels[i]` of row `rows[i]`. `rows` is sorted.
    """
    values = logits.float() if temperature == 1 else logits.float() / temperature
    logprobs = values.log_softmax(-1)
    totals = values[:, 0] - logprobs[:, 0]
    return logprobs[rows, labels], totals, entropy(logprobs) if with_entropy else torch.zeros_like(totals)


def entropy(logprobs: Tensor) -> Tensor:
    """Over the last axis, which may hold -inf."""
    return -(logprobs.exp() * logprobs.masked_fill(logprobs.isneginf(), 0)).sum(-1)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to the float32 `total`, in place."""
    return total.addmm_(left, right) if left.dtype == total.dtype else total.add_(left @ right)
