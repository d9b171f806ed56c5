"""A linear map that is applied to several chunks of rows, and sums their weight gradients in float32.

Autograd would write a whole weight gradient for each chunk, and add those up in the weight's precision.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nemo_rl.nn.kernels.table import Kernels


def chunked_linear(weight: Tensor, kernels: Kernels) -> Callable[[Tensor], Tensor]:
    total = _Sum(kernels)
    shared = _Collect.apply(weight, total)
    return lambda rows: _Project.apply(rows, shared, total)


@dataclass
class _Sum:
    kernels: Kernels
    value: Tensor | None = None


class _Collect(torch.autograd.Function):
    """Its backward runs after that of every chunk, and gives the weight their sum."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, total: _Sum) -> Tensor:
        ctx.total = total
        ctx.set_materialize_grads(False)
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor, None]:
        value, ctx.total.value = ctx.total.value, None
        return value, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, total: _Sum) -> Tensor:
        ctx.total = total
        ctx.save_for_backward(rows, weight)
        return linear(rows, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (rows, weight), total = ctx.saved_tensors, ctx.total
        if total.value is None:
            total.value = torch.zeros_like(weight, dtype=torch.float32)
        total.kernels.add_product(total.value, gradient.T, rows)
        return gradient @ weight, None, None
