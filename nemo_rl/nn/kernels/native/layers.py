"""The kernels of `layers.c` as differentiable operators. `../plain.py` documents their arguments.

The backward of SwiGLU or of the log-softmax overwrites its inputs, so nothing else may still need them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import increment_version

from nemo_rl.nn.kernels.native.library import call, require_shapes

NORM_BLOCK_ROWS = 32  # the gradient of a norm's weight is summed over this many rows at a time


def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    require_shapes(weight.shape == states.shape[-1:], states, weight)
    return _RMSNorm.apply(states.contiguous(), (weight + offset if offset else weight).contiguous(), float(eps))


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    for states in (query, key):
        require_shapes(
            cos.shape == sin.shape and len(cos) == states.shape[1] and cos.shape[1] <= states.shape[3], states, cos
        )
    return _Rope.apply(query, cos, sin, 1.0), _Rope.apply(key, cos, sin, 1.0)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    require_shapes(gate.shape == up.shape, gate, up)
    return _SwiGLU.apply(gate.contiguous(), up.contiguous())


def joined_swiglu(gate_and_up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate_and_up.contiguous())


def log_softmax(
    logits: Tensor, rows: Tensor, labels: Tensor, temperature: float, with_entropy: bool
) -> tuple[Tensor, Tensor, Tensor]:
    logprobs, logsumexps, entropies = _LogSoftmax.apply(logits.contiguous(), rows, labels, 1 / temperature)
    return logprobs, logsumexps, entropies if with_entropy else torch.zeros_like(entropies)


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        output = states.new_empty(states.shape)
        inverse_rms = states.new_empty(states.shape[:-1])
        call("rms_norm", output, inverse_rms, states, weight, inverse_rms.numel(), len(weight), eps)
        ctx.save_for_backward(states, weight, inverse_rms)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        states, weight, inverse_rms = ctx.saved_tensors
        rows = inverse_rms.numel()
        states_gradient = states.new_empty(states.shape)
        by_block = weight.new_zeros(-(-rows // NORM_BLOCK_ROWS), len(weight))
        inputs = gradient.contiguous(), states, weight, inverse_rms
        call("rms_norm_backward", states_gradient, by_block, *inputs, rows, len(weight), NORM_BLOCK_ROWS)
        return states_gradient, by_block.sum(0), None


class _Rope(torch.autograd.Function):
    """Rotates forwards for a `direction` of 1, and backwards for -1. Each is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor, direction: float) -> Tensor:
        output = states.new_empty(states.shape)
        inputs = states.contiguous(), cos.contiguous(), sin.contiguous()
        call("rope", output, *inputs, *states.shape, cos.shape[1], direction)
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _Rope.apply(gradient, *ctx.saved_tensors, -ctx.direction), None, None, None


class _SwiGLU(torch.autograd.Function):
    """Its inputs are the gate and the up values, or one tensor with both as the halves of its last axis."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> Tensor:
        gate, up, sizes = _gate_and_up(inputs)
        output = gate.new_empty(gate.shape)
        call("swiglu", output, gate, up, *sizes)
        ctx.save_for_backward(*inputs)
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        inputs = ctx.saved_tensors
        gate, up, sizes = _gate_and_up(inputs)
        call("swiglu_backward", gate, up, gradient.contiguous(), *sizes)
        increment_version(inputs)  # so that autograd refuses any later use of them
        return tuple(overwritten.detach() for overwritten in inputs)


def _gate_and_up(inputs: tuple[Tensor, ...]) -> tuple[Tensor, Tensor, tuple[int, int, int]]:
    """The gate and the up values, with their rows, width and row stride."""
    gate, up = inputs if len(inputs) == 2 else inputs[0].chunk(2, -1)
    return gate, up, (gate.shape[:-1].numel(), gate.shape[-1], inputs[0].shape[-1])


class _LogSoftmax(torch.autograd.Function):
    """With z = scale * (logit - the row's maximum), a logprob is z - log(sum(e^z)), which loses no digits near 0."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, labels: Tensor, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        maxima, sums, mean_z = logits.new_empty(3, len(logits))
        call("softmax_statistics", maxima, sums, mean_z, logits, *logits.shape, scale)
        ctx.save_for_backward(logits, rows, labels, maxima, sums, mean_z)
        ctx.scale = scale
        log_sums = sums.log()
        logprobs = (logits[rows, labels] - maxima[rows]) * scale - log_sums[rows]
        return logprobs, maxima * scale + log_sums, log_sums - mean_z

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor, None, None, None]:
        logits, rows, labels, maxima, sums, mean_z = ctx.saved_tensors
        logprob_gradients, logsumexp_gradients, entropy_gradients = (ctx.scale * part for part in output_gradients)
        # For a logit with probability p, a logprob of its row has the derivative -p, plus 1 if it is the label. The
        # log-sum-exp has p, and the entropy has p * (mean_z - z).
        offsets = logsumexp_gradients.index_add(0, rows, logprob_gradients, alpha=-1) + entropy_gradients * mean_z
        call("softmax_backward", logits, maxima, offsets / sums, -entropy_gradients / sums, *logits.shape, ctx.scale)
        gradient = logits.detach()
        gradient.view(-1).index_add_(0, rows * logits.shape[1] + labels, logprob_gradients)
        return gradient, None, None, None
