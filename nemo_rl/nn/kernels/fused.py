"""The operators of `plain.py` as one pass over memory each, through liger-kernel. Importing this imports Triton.

The backward of a gated activation overwrites its inputs, so nothing else may need those then.
"""

import torch
from liger_kernel.ops.geglu import LigerGELUMulFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from liger_kernel.ops.rope import LigerStridedRopeFunction
from liger_kernel.ops.swiglu import LigerFusedGateUpSiLUMulFunction, LigerSiLUMulFunction
from torch import Tensor

from nemo_rl.nn.kernels.log_softmax import LogSoftmax

swiglu, geglu, log_softmax = LigerSiLUMulFunction.apply, LigerGELUMulFunction.apply, LogSoftmax.apply


def rms_norm(states: Tensor, weight: Tensor, eps: float, offset: float = 0.0) -> Tensor:
    # It rounds where transformers does. It is not in place, as a residual may share the incoming gradient.
    return LigerRMSNormFunction.apply(states, weight, eps, offset, "gemma" if offset else "llama", False)


def rope(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return LigerStridedRopeFunction.apply(query, key, cos, sin, cos.shape[1], 1)


def joined_swiglu(gate_and_up: Tensor) -> Tensor:
    rows = gate_and_up.flatten(0, -2)  # in liger-kernel 0.8.7, the gradient of more axes has the wrong shape
    return LigerFusedGateUpSiLUMulFunction.apply(rows, True).unflatten(0, gate_and_up.shape[:-1])


def add_product(total: Tensor, left: Tensor, right: Tensor) -> Tensor:
    if left.dtype == total.dtype:
        return total.addmm_(left, right)
    return torch.addmm(total, left, right, total.dtype, out=total)  # cuBLAS adds without rounding the product
