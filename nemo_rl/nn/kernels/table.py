"""Which kernel serves each operator: the fused one on a GPU where it passes its check, and else the plain one."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.errors import first_line
from nemo_rl.nn import flash
from nemo_rl.nn.attention import attention_fault
from nemo_rl.nn.kernels import check, plain, recurrent


@dataclass(frozen=True)
class Kernels:
    rms_norm: Callable[..., Tensor] = plain.rms_norm
    rope: Callable[..., tuple[Tensor, Tensor]] = plain.rope
    swiglu: Callable[..., Tensor] = plain.swiglu
    joined_swiglu: Callable[..., Tensor] = plain.joined_swiglu
    geglu: Callable[..., Tensor] = plain.geglu
    log_softmax: Callable[..., tuple[Tensor, Tensor, Tensor]] = plain.log_softmax
    add_product: Callable[..., Tensor] = plain.add_product
    causal_conv: Callable[..., Tensor] = recurrent.causal_conv
    delta_rule: Callable[..., recurrent.Result] = recurrent.delta_rule
    linear_attention: Callable[..., recurrent.Result] = recurrent.linear_attention
    linear_scan: Callable[..., recurrent.Result] = recurrent.linear_scan

    are_fused: bool = False
    fallback: str | None = None  # what was wanted and failed its check


PLAIN = Kernels()


def choose_kernels(device: torch.device, dtype: torch.dtype, fused: bool, head_dim: int) -> Kernels:
    """All ranks must call it, and get one answer: the head's chunks, and so its collectives, depend on it."""
    if device.type != "cuda" or not fused:
        return PLAIN
    slower = flash.use_newest(device, partial(attention_fault, device, head_dim)) if dtype == torch.bfloat16 else None
    faults = [f"{name}: {fault}" for name, fault in fused_faults(device, dtype).items() if fault]
    all_pass = torch.tensor(int(not faults), device=device)
    dist.all_reduce(all_pass, dist.ReduceOp.MIN)
    if all_pass.item() and not faults:
        return replace(fused_kernels(), fallback=slower and f"{slower}. Using version 2. Run nemo-rl doctor.")
    cause = faults[0] if faults else "on another rank"
    return replace(PLAIN, fallback=f"A fused kernel fails ({cause}). Using slower ones. Run nemo-rl doctor.")


def fused_kernels() -> Kernels:
    module = import_module("nemo_rl.nn.kernels.fused")
    return Kernels(**{name: getattr(module, name) for name in check.ARGUMENTS}, are_fused=True)


@cache
def fused_faults(device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """For each operator, what is wrong with its fused kernel here."""
    try:
        kernels = fused_kernels()
    except Exception as error:  # Triton looks for a driver as it is imported
        return dict.fromkeys(check.ARGUMENTS, first_line(error))
    return {name: check.operator_fault(name, getattr(kernels, name), device, dtype) for name in check.ARGUMENTS}
