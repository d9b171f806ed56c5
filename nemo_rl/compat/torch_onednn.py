"""oneDNN's float32 matrix products, for `nn/cpu_layers.py`.

torch 2.11 to 2.14 send float32 products on a CPU to MKL, which is slower. Only undocumented operators reach oneDNN.
"""

import torch
from torch import Tensor

IS_AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def linear(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, without a gradient. `left` must be contiguous."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


def weight_gradient(gradient: Tensor, rows: Tensor, weight: Tensor) -> Tensor:
    """`gradient.T @ rows`, of two tensors from `to_mkldnn`. Only the shape and dtype of `weight` are read."""
    return torch.ops.aten.mkldnn_linear_backward_weights(gradient, rows, weight, False)[0]
