"""Comparing a fused kernel with its plain twin, in value and gradient, on the device that will run it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import first_line
from nemo_rl.nn.kernels import plain, recurrent
from nemo_rl.packing.segments import Runs

# Relative errors; several times what rounding gives.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}

type Draw = Callable[..., Tensor]  # from a shape to a tensor that wants a gradient


def _rope(draw: Draw) -> tuple[Any, ...]:
    angles = draw(9, 16).detach().repeat(1, 2)
    return draw(2, 9, 6, 32), draw(2, 9, 2, 32), angles.cos(), angles.sin()


def _log_softmax(draw: Draw) -> tuple[Any, ...]:
    logits = draw(4, 9000)
    rows, labels = torch.tensor([[0, 0, 0, 2, 3], [5, 8999, 5, 0, 8192]], device=logits.device)
    return 4 * logits, rows, labels, 0.7, True


ARGUMENTS: dict[str, Callable[[Draw], tuple[Any, ...]]] = {
    "rms_norm": lambda draw: (draw(2, 9, 96), draw(96), 1e-6),
    "rope": _rope,
    "swiglu": lambda draw: (draw(2, 9, 96), draw(2, 9, 96)),
    "joined_swiglu": lambda draw: (draw(9, 1, 192),),
    "geglu": lambda draw: (draw(2, 9, 96), draw(2, 9, 96)),
    "log_softmax": _log_softmax,
    "add_product": lambda draw: (draw(24, 16).detach().float(), draw(9, 24).detach().T, draw(9, 16).detach()),
}


def _runs(draw: Draw) -> Runs:
    return Runs((70, 1, 9), draw(1).device, are_continued=True)


def _heads(draw: Draw) -> tuple[Tensor, ...]:
    return draw(80, 1, 32), draw(80, 1, 32), draw(80, 2, 32), -0.1 * draw(80, 2).float().sigmoid()


# Only a model that has such an operator has it checked, since these take long to compile.
RECURRENT_ARGUMENTS: dict[str, Callable[[Draw], tuple[Any, ...]]] = {
    "causal_conv": lambda draw: (draw(80, 64), draw(64, 4), draw(64), draw(3, 3, 64), _runs(draw), True),
    "delta_rule": lambda draw: (*_heads(draw), draw(80, 2).sigmoid(), draw(3, 2, 32, 32).float(), _runs(draw)),
    "linear_attention": lambda draw: (*_heads(draw), draw(3, 2, 32, 32).float(), _runs(draw)),
    "linear_scan": lambda draw: (
        draw(80, 64).float(),
        -draw(80, 64).float().sigmoid(),
        draw(3, 64).float(),
        _runs(draw),
    ),
}


def operator_fault(name: str, kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> str | None:
    twin = getattr(plain if name in ARGUMENTS else recurrent, name)
    return fault(kernel, twin, (ARGUMENTS | RECURRENT_ARGUMENTS)[name], device, dtype)


def fault(
    kernel: Callable[..., Any],
    twin: Callable[..., Any],
    arguments: Callable[[Draw], tuple[Any, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Say how `kernel` fails or differs from `twin`, if it does."""
    try:
        actual, expected = (_results(function, arguments, device, dtype) for function in (kernel, twin))
        errors = [(own - true).norm() / true.norm() for own, true in zip(actual, expected, strict=True)]
        error = torch.stack(errors).max().item()
    except Exception as failure:  # compilers and drivers fail in ways of their own
        return first_line(failure)
    return None if error <= TOLERANCE[dtype] else f"it differs from plain torch by a relative {error:.1e}"


@torch.enable_grad()
def _results(
    function: Callable[..., Any], arguments: Callable[[Draw], tuple[Any, ...]], device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """The outputs and the gradients. Each call draws the same numbers."""
    random, leaves = torch.Generator().manual_seed(0), list[Tensor]()

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=random).to(device, dtype)

    def draw(*shape: int) -> Tensor:
        leaves.append(noise(*shape).requires_grad_())
        return leaves[-1].clone()  # which a kernel may overwrite

    outputs = function(*arguments(draw))
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if outputs[0].requires_grad:
        torch.autograd.backward(outputs, [noise(*output.shape).to(output.dtype) for output in outputs])
    return [own.detach().float() for own in (*outputs, *(leaf.grad for leaf in leaves)) if own is not None]
