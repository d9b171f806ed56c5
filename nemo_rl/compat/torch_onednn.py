"""oneDNN's float32 matrix product, for `nn/cpu_layers.py`.

torch 2.11 to 2.14 send float32 products on a CPU to MKL, which is slower. Only a private operator reaches oneDNN.
"""

import torch
from torch import Tensor

IS_AVAILABLE = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability().startswith("AVX")


def linear(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right.T`, without a gradient. `left` must be contiguous."""
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")
