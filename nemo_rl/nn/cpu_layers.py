"""Linear layers and embeddings for a CPU, where new memory costs as much as arithmetic.

Autograd writes each weight gradient into a new tensor, and then adds that up. These add straight to the sum that the
weight already has, so they suit only weights whose gradients no hook or collective waits for.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

FEW_ROWS = 64  # up to so many, the weight is the faster left operand, as only the right one is rearranged
LEAST_WEIGHTS = 2**16  # oneDNN generates code for each shape, which a smaller product does not repay
_HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def use_cpu_layers(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_run_linear, module)  # type: ignore[method-assign]
        elif type(module) is nn.Embedding:
            module.forward = partial(run_embedding, module)  # type: ignore[method-assign]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    rows = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None]
    outputs = _Linear.apply(rows, weight) if torch.is_grad_enabled() else product(rows, weight)
    return (outputs if bias is None else outputs + bias).view(*inputs.shape[:-1], len(weight))


def run_embedding(layer: Any, ids: Tensor) -> Tensor:
    return _Embedding.apply(ids, layer.weight, getattr(layer, "padding_idx", None))


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, without a gradient. torch would ask MKL, which is slower than oneDNN."""
    is_float32 = rows.dtype == weight.dtype == torch.float32
    if not (_HAS_ONEDNN and is_float32 and rows.is_cpu and len(rows) and weight.numel() >= LEAST_WEIGHTS):
        return functional.linear(rows, weight)
    multiply = torch.ops.mkldnn._linear_pointwise
    if len(rows) <= FEW_ROWS and weight.is_contiguous():
        return multiply(weight, rows.contiguous(), None, "none", [], "").T.contiguous()
    return multiply(rows.contiguous(), weight, None, "none", [], "")


def _run_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _gradient_sum(weight: Tensor) -> Tensor:
    if hasattr(weight, "main_grad"):  # Megatron's
        return weight.main_grad
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight  # a saved tensor comes back from recomputation as a copy, without its sum
        ctx.save_for_backward(rows if weight.requires_grad else None)
        return product(rows, weight).detach()  # torch forbids changing a view that a Function returns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        if ctx.needs_input_grad[1]:
            _gradient_sum(ctx.weight).addmm_(gradient.T, *ctx.saved_tensors)
        return product(gradient, ctx.weight.T) if ctx.needs_input_grad[0] else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.ids, ctx.weight, ctx.padding = ids.flatten(), weight, padding
        return functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        rows = gradient.reshape(len(ctx.ids), ctx.weight.shape[1])
        if ctx.padding is not None:
            rows = rows.masked_fill(ctx.ids[:, None] == ctx.padding, 0)
        _gradient_sum(ctx.weight).index_add_(0, ctx.ids, rows)
        return None, None, None
