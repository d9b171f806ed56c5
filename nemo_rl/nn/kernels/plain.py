"""Norms, RoPE, activations and the output head's operators, in plain torch.

A worker runs these functions where it has no fused kernels. They are also the references that the kernels of `fused.py`
and `native/` are checked against.
"""

import torch
from torch import Tensor
from torch.nn import functional


def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    """Normalise the last axis by its root mean square, and scale it by `offset + weight`. Gemma's offset is 1."""
    scale = weight + offset if offset else weight
    return functional.rms_norm(states, weight.shape, scale, eps)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Apply rotary position embeddings to the first `rotary_dim` values of each head, and return query and key.

    `query` and `key` are [batch, rows, heads, dim]. `cos` and `sin` are [rows, rotary_dim], with two equal halves:
    as in transformers, value i is rotated together with value i + rotary_dim / 2.
    """
    return _rotate(query, cos, sin), _rotate(key, cos, sin)


def _rotate(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    rotary_dim = cos.shape[1]
    if rotary_dim < states.shape[-1]:
        rotated = _rotate(states[..., :rotary_dim], cos, sin)
        return torch.cat([rotated, states[..., rotary_dim:]], -1)
    first_half, second_half = states.chunk(2, -1)
    return states * cos[:, None] + torch.cat([-second_half, first_half], -1) * sin[:, None]


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The activation of a gated MLP, from the outputs of its gate and up projections."""
    return functional.silu(gate) * up


def joined_swiglu(gate_and_up: Tensor) -> Tensor:
    """`swiglu` for one projection whose output holds both the gate and the up half, as in Megatron."""
    gate, up = gate_and_up.chunk(2, -1)
    return swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor) -> Tensor:
    """Like `swiglu`, with the tanh approximation of GELU in place of SiLU."""
    return functional.gelu(gate, approximate="tanh") * up


def log_softmax(
    logits: Tensor, rows: Tensor, labels: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the logprobs of the targets under `softmax(logits / temperature)`.

    Args:
        logits: [rows, vocabulary].
        rows: [targets], sorted. The row that predicts each target. A row may have no target, or several.
        labels: [targets]. The token id of each target.
        temperature: Divides the logits.
        with_entropy: Whether to compute the entropies. If not, they are zeros.

    Returns:
        In float32: the logprob of each target, the log-sum-exp of each row, and the entropy of each row.
    """
    scaled_logits = logits.float()
    if temperature != 1:
        scaled_logits = scaled_logits / temperature
    logprobs = scaled_logits.log_softmax(-1)
    logsumexps = scaled_logits[:, 0] - logprobs[:, 0]
    entropies = entropy(logprobs) if with_entropy else torch.zeros_like(logsumexps)
    return logprobs[rows, labels], logsumexps, entropies


def entropy(logprobs: Tensor) -> Tensor:
    """The entropy of each distribution along the last axis. Logprobs may be -inf, as they are after top-k or top-p."""
    finite_logprobs = logprobs.masked_fill(logprobs.isneginf(), 0)
    return -(logprobs.exp() * finite_logprobs).sum(-1)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Add `left @ right` to the float32 `total` in place, and return `total`. The factors may be in bfloat16."""
    if left.dtype == total.dtype:
        return total.addmm_(left, right)
    return total.add_(left @ right)
