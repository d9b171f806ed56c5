"""Which kernel serves each operator: the fused one on a GPU where it passes its check, and else the plain one."""

import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base.imports import reveal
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
    delta_rule: Callable[..., recurrent.Scanned] = recurrent.delta_rule
    linear_attention: Callable[..., recurrent.Scanned] = recurrent.linear_attention
    linear_scan: Callable[..., recurrent.Scanned] = recurrent.linear_scan

    are_fused: bool = False
    fallback: str | None = None  # what was wanted and failed its check


PLAIN = Kernels()


def choose_kernels(
    device: torch.device, dtype: torch.dtype, fused: bool, head_dim: int, sinks: bool = False
) -> Kernels:
    """All ranks must call it, and get one answer: the head's chunks, and so its collectives, depend on it."""
    if device.type != "cuda" or not fused:
        return PLAIN
    check_attention = partial(attention_fault, device, head_dim, sinks)
    slower = flash.use_newest(device, check_attention) if dtype == torch.bfloat16 else None
    faults = [f"{name}: {fault}" for name, fault in fused_faults(device, dtype).items() if fault]
    if _all_pass(not faults, device):
        return replace(fused_kernels(), fallback=slower and f"{slower}. Using version 2. Run nemo-rl doctor.")
    cause = faults[0] if faults else "on another rank"
    return replace(PLAIN, fallback=f"A fused kernel fails ({cause}). Using slower ones. Run nemo-rl doctor.")


def with_recurrent_kernels(kernels: Kernels, names: Sequence[str], device: torch.device, dtype: torch.dtype) -> Kernels:
    """Add the fused form of each named operator that passes its check. All ranks must call it, and get one answer.

    float32 keeps the plain ones, as the fused ones round their products to ten bits.
    """
    for name in names if kernels.are_fused and dtype == torch.bfloat16 else ():
        if _all_pass(not (fault := recurrent_fault(name, device, dtype)), device):
            kernels = replace(kernels, **{name: recurrent_kernel(name)})
        else:
            cause = f"{name}: {fault}" if fault else "on another rank"
            kernels = replace(
                kernels, fallback=f"A fused kernel fails ({cause}). Using a slower one. Run nemo-rl doctor."
            )
    return kernels


def offer_recurrent_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Let transformers' own layers find flash-linear-attention where it serves. Call it before a model is imported."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        _reveal_fla()
    else:  # it would advise installing kernels that are of no use here
        logging.getLogger("transformers.integrations.hub_kernels").disabled = True


def _reveal_fla() -> None:
    reveal("fla")
    # It waits for the GPU whenever it meets runs that it does not remember, and a pack has some for each level.
    os.environ.setdefault("FLA_TENSOR_CACHE_SIZE", "256")


def recurrent_kernel(name: str) -> Any:
    _reveal_fla()
    return getattr(import_module("nemo_rl.nn.kernels.fused_recurrent"), name)


@cache
def recurrent_fault(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    return check.operator_fault(name, lambda *args: recurrent_kernel(name)(*args), device, dtype)


def _all_pass(passes: bool, device: torch.device) -> bool:
    verdict = torch.tensor(int(passes), device=device)
    dist.all_reduce(verdict, dist.ReduceOp.MIN)
    return bool(verdict.item()) and passes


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
