"""Faster linear layers and embeddings for a CPU, where allocating memory costs as much as arithmetic.

The policy workers and the transformers engine use them when there is no GPU. Autograd writes each weight gradient into
a new tensor, and then adds that to `weight.grad`. These layers add to `weight.grad` directly. So they suit only weights
whose gradients no hook or collective waits for.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from nemo_rl.compat import torch_onednn
from nemo_rl.nn.kernels.native import products

# oneDNN rearranges its right operand. With up to this many rows, it is faster with the weight on the left, and the
# native kernel, which rearranges nothing, is faster still.
FEW_ROWS = 64
# oneDNN generates code for each shape, which is not worth it for a weight with fewer elements than this.
LEAST_WEIGHTS = 2**16
# oneDNN computes this many rows of a weight's gradient at a time, because it copies its operands and its result.
GRADIENT_BLOCK = 2048


def use_cpu_layers(model: nn.Module, native: bool = False) -> None:
    """Make the model's plain linear layers and embeddings use this file's functions. See `product` for `native`."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_run_linear, module, native)  # type: ignore[method-assign]
        elif type(module) is nn.Embedding:
            module.forward = partial(run_embedding, module)  # type: ignore[method-assign]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None, native: bool = False) -> Tensor:
    """Like `torch.nn.functional.linear`, but the backward pass adds to the weight's gradient in place."""
    rows = inputs.flatten(0, -2) if inputs.ndim > 1 else inputs[None]
    outputs = _Linear.apply(rows, weight) if torch.is_grad_enabled() else product(rows, weight, native)
    if bias is not None:
        outputs = outputs + bias
    return outputs.view(*inputs.shape[:-1], len(weight))


def run_embedding(layer: Any, ids: Tensor) -> Tensor:
    """The forward of an embedding layer, whose backward pass adds to the weight's gradient in place."""
    return _Embedding.apply(ids, layer.weight, getattr(layer, "padding_idx", None))


def product(rows: Tensor, weight: Tensor, native: bool = False) -> Tensor:
    """`rows @ weight.T`, without a gradient. It uses oneDNN where that is faster than torch's default.

    With `native`, few rows go to the kernel of `kernels/native`, which must have passed its check.
    """
    suits_few_rows = len(rows) <= FEW_ROWS and weight.is_contiguous()
    if native and suits_few_rows and _are_float32_on_cpu(rows, weight):
        return products.product(rows, weight)
    if not _suits_onednn(rows, weight):
        return functional.linear(rows, weight)
    if suits_few_rows:
        return torch_onednn.linear(weight, rows.contiguous()).T.contiguous()
    return torch_onednn.linear(rows.contiguous(), weight)


def _add_weight_gradient(total: Tensor, gradient: Tensor, rows: Tensor) -> None:
    """Add `gradient.T @ rows` to `total`."""
    if len(rows) <= FEW_ROWS or not _suits_onednn(rows, total):
        total.addmm_(gradient.T, rows)
        return
    onednn_rows = rows.to_mkldnn()
    for block, block_gradient in zip(total.split(GRADIENT_BLOCK), gradient.split(GRADIENT_BLOCK, 1), strict=True):
        block += torch_onednn.weight_gradient(block_gradient.to_mkldnn(), onednn_rows, block)


def _are_float32_on_cpu(rows: Tensor, weight: Tensor) -> bool:
    return rows.is_cpu and rows.dtype == weight.dtype == torch.float32


def _suits_onednn(rows: Tensor, weight: Tensor) -> bool:
    is_large_enough = len(rows) > 0 and weight.numel() >= LEAST_WEIGHTS
    return torch_onednn.IS_AVAILABLE and is_large_enough and _are_float32_on_cpu(rows, weight)


def _run_linear(layer: nn.Linear, native: bool, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias, native)


def _accumulated_gradient(weight: Tensor) -> Tensor:
    """The tensor in which the weight's gradient accumulates."""
    if hasattr(weight, "main_grad"):  # Megatron's buffer
        return weight.main_grad
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight)
    return weight.grad


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        # Under activation checkpointing, a saved tensor would come back as a copy without its `grad`.
        ctx.weight = weight
        ctx.save_for_backward(rows if weight.requires_grad else None)
        return product(rows, weight).detach()  # torch forbids in-place changes to a view that a Function returns

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None]:
        if ctx.needs_input_grad[1]:
            _add_weight_gradient(_accumulated_gradient(ctx.weight), gradient, *ctx.saved_tensors)
        rows_gradient = product(gradient, ctx.weight.T) if ctx.needs_input_grad[0] else None
        return rows_gradient, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding_id: int | None) -> Tensor:
        ctx.ids = ids.flatten()
        ctx.weight = weight
        ctx.padding_id = padding_id
        return functional.embedding(ids, weight).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        rows = gradient.reshape(len(ctx.ids), ctx.weight.shape[1])
        if ctx.padding_id is not None:
            rows = rows.masked_fill(ctx.ids[:, None] == ctx.padding_id, 0)
        _accumulated_gradient(ctx.weight).index_add_(0, ctx.ids, rows)
        return None, None, None
