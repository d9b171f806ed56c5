"""The matrix product of `products.c`, for the few rows of a decoding step."""

from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import linear

from nemo_rl.nn.kernels import check
from nemo_rl.nn.kernels.native import library


def product(rows: Tensor, weight: Tensor) -> Tensor:
    """`rows @ weight.T`, without a gradient."""
    outputs, inputs = weight.shape
    library.require_shapes(rows.shape[1:] == (inputs,), rows, weight)
    result = rows.new_empty(len(rows), outputs)
    rows = rows.contiguous()
    weight = weight.contiguous()
    bias = None
    scale = 1.0
    accumulate = False
    library.call("product", result, rows, weight, bias, len(rows), inputs, outputs, outputs, scale, accumulate)
    return result


@cache
def fault() -> str | None:
    """Compile the kernels if need be, and check the product. Returns what is wrong, or None if nothing is."""

    def make_arguments(draw: check.Draw) -> tuple[Tensor, Tensor]:
        return draw(7, 75).detach(), draw(29, 75).detach()  # no size fills the kernel's tiles

    return library.fault() or check.fault(product, linear, make_arguments, torch.device("cpu"), torch.float32)
