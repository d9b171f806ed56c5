"""The table of operators that a worker's model calls, and the choice between fused kernels and plain torch.

A worker calls `choose_kernels` as it starts, then `with_recurrent_kernels`, and builds its model with the result. The
fused kernels are used only if they pass their checks on every rank (see `check.py`). All ranks must make the same
choice, because the size of the output head's chunks, and so the number of collectives, depends on it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.compat import fla_settings
from nemo_rl.compat.hidden_imports import reveal
from nemo_rl.errors import first_line
from nemo_rl.nn import flash
from nemo_rl.nn.attention import attention_fault
from nemo_rl.nn.kernels import check, plain, recurrent
from nemo_rl.nn.kernels.native import layers as native_layers
from nemo_rl.nn.kernels.native import library


@dataclass(frozen=True)
class Kernels:
    """One implementation of each operator. The defaults are plain torch, and document the arguments."""

    rms_norm: Callable[..., Tensor] = plain.rms_norm
    rope: Callable[..., tuple[Tensor, Tensor]] = plain.rope
    swiglu: Callable[..., Tensor] = plain.swiglu
    joined_swiglu: Callable[..., Tensor] = plain.joined_swiglu
    geglu: Callable[..., Tensor] = plain.geglu
    log_softmax: Callable[..., tuple[Tensor, Tensor, Tensor]] = plain.log_softmax
    add_product: Callable[..., Tensor] = plain.add_product

    causal_conv: Callable[..., Tensor] = recurrent.causal_conv
    delta_rule: Callable[..., recurrent.ScanResult] = recurrent.delta_rule
    linear_attention: Callable[..., recurrent.ScanResult] = recurrent.linear_attention
    linear_scan: Callable[..., recurrent.ScanResult] = recurrent.linear_scan

    are_fused: bool = False  # whether `rms_norm` to `add_product` are fused; recurrent operators are chosen singly
    fallback: str | None = None  # a warning for the user, if a faster kernel failed its check


PLAIN = Kernels()


def choose_kernels(
    device: torch.device, dtype: torch.dtype, fused: bool, head_dim: int, sinks: bool = False
) -> Kernels:
    """Return the fused kernels if all of them pass their checks, and otherwise the plain ones.

    This is a collective: every rank must call it. In bfloat16 it also switches the process to the newest
    FlashAttention that works. The recurrent operators stay plain; see `with_recurrent_kernels`.

    Args:
        device: This rank's device. A CPU has fused kernels only in float32.
        dtype: The dtype that the model computes in.
        fused: The setting `policy.fused_kernels`.
        head_dim: The size of the model's attention heads, at which attention is checked.
        sinks: Whether the model has attention sinks, which are then checked too.
    """
    if not fused or (device.type == "cpu" and dtype != torch.float32):
        return PLAIN
    flash_fault = None
    if dtype == torch.bfloat16:
        flash_fault = flash.use_newest(device, partial(attention_fault, device, head_dim, sinks))

    fault = _first_fault(device, dtype, head_dim)
    if not _passes_on_all_ranks(not fault, device):
        cause = fault or "on another rank"
        return replace(PLAIN, fallback=f"A fused kernel fails ({cause}). Using slower ones. Run nemo-rl doctor.")
    if flash_fault:
        return replace(_fused_on(device), fallback=f"{flash_fault}. Using version 2. Run nemo-rl doctor.")
    return _fused_on(device)


def with_recurrent_kernels(kernels: Kernels, names: Sequence[str], device: torch.device, dtype: torch.dtype) -> Kernels:
    """Return `kernels` with a fused kernel for each recurrent operator in `names` that passes its check.

    This is a collective: every rank must call it. float32 keeps the plain operators, because the fused ones round
    their products to TF32's ten bits.
    """
    if not kernels.are_fused or dtype != torch.bfloat16:
        return kernels
    for name in names:
        fault = recurrent_fault(name, device, dtype)
        if _passes_on_all_ranks(not fault, device):
            kernels = replace(kernels, **{name: recurrent_kernel(name)})
        else:
            cause = f"{name}: {fault}" if fault else "on another rank"
            warning = f"A fused kernel fails ({cause}). Using a slower one. Run nemo-rl doctor."
            kernels = replace(kernels, fallback=warning)
    return kernels


def offer_recurrent_kernels(device: torch.device, dtype: torch.dtype) -> None:
    """Let the recurrent layers of transformers use flash-linear-attention, in bfloat16 on a GPU.

    Those layers run wherever a model is not packed, as in generation. Call this before transformers imports the
    model's Python module.
    """
    if device.type == "cuda" and dtype == torch.bfloat16:
        _allow_importing_fla()
    else:
        fla_settings.silence_advice_to_install_fla()


def fused_kernels() -> Kernels:
    """Return the table with the kernels of `fused.py`, unchecked. This imports Triton."""
    from nemo_rl.nn.kernels import fused

    operators = {name: getattr(fused, name) for name in check.ARGUMENTS}
    return Kernels(**operators, are_fused=True)


def native_kernels() -> Kernels:
    """Return the table with the CPU's kernels, unchecked. Their first call compiles them."""
    names = ("rms_norm", "rope", "swiglu", "joined_swiglu", "log_softmax")
    return Kernels(**{name: getattr(native_layers, name) for name in names}, are_fused=True)


def _first_fault(device: torch.device, dtype: torch.dtype, head_dim: int) -> str | None:
    is_cpu = device.type == "cpu"
    if is_cpu and (fault := library.fault()):
        return fault
    faults = fused_faults(device, dtype)
    if is_cpu:
        faults = faults | {"attention": attention_fault(device, head_dim, native=True)}
    return next((f"{name}: {fault}" for name, fault in faults.items() if fault), None)


def _fused_on(device: torch.device) -> Kernels:
    return native_kernels() if device.type == "cpu" else fused_kernels()


@cache
def fused_faults(device: torch.device, dtype: torch.dtype) -> dict[str, str | None]:
    """Check the device's fused kernels. Return, by operator name, what is wrong with each, or None if nothing is."""
    try:
        kernels = _fused_on(device)
    except Exception as error:  # Triton looks for a driver as it is imported
        return dict.fromkeys(check.ARGUMENTS, first_line(error))
    return {name: check.operator_fault(name, getattr(kernels, name), device, dtype) for name in check.ARGUMENTS}


def recurrent_kernel(name: str) -> Any:
    """Return the kernel `name` of `fused_recurrent.py`, unchecked. This imports flash-linear-attention."""
    _allow_importing_fla()
    from nemo_rl.nn.kernels import fused_recurrent

    return getattr(fused_recurrent, name)


@cache
def recurrent_fault(name: str, device: torch.device, dtype: torch.dtype) -> str | None:
    """Check the kernel `name` of `fused_recurrent.py`. Return what is wrong with it, or None if nothing is."""
    try:
        kernel = recurrent_kernel(name)
    except Exception as error:  # flash-linear-attention is missing, or cannot be imported
        return first_line(error)
    return check.operator_fault(name, kernel, device, dtype)


def _allow_importing_fla() -> None:
    """Make flash-linear-attention (the package `fla`) importable, and enlarge its index cache.

    Every process hides the package at first, because transformers would spend seconds on importing it.
    """
    reveal("fla")
    fla_settings.enlarge_fla_index_cache()


def _passes_on_all_ranks(passes_here: bool, device: torch.device) -> bool:
    verdict = torch.tensor(int(passes_here), device=device)
    dist.all_reduce(verdict, dist.ReduceOp.MIN)
    return bool(verdict.item()) and passes_here  # on a simulated GPU, the tensor holds no real value
