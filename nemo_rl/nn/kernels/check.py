"""Checks that a fused kernel computes the same values and gradients as its reference in plain torch.

A worker runs these checks on its device as it starts (see `table.py`), and so does `nemo-rl doctor`. A check returns a
*fault*: one line that says how the kernel failed or differed, or None if it passed.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import first_line
from nemo_rl.nn.kernels import plain, recurrent
from nemo_rl.packing.segments import Runs

# The largest relative error that passes. It is several times what rounding gives.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}

# `draw(*shape)` returns a random tensor. The check also compares the tensor's gradient, unless it is detached.
type Draw = Callable[..., Tensor]
# Builds the arguments of one call of an operator, with `draw` as its only source of random numbers.
type MakeArguments = Callable[[Draw], tuple[Any, ...]]


def operator_fault(name: str, kernel: Callable[..., Any], device: torch.device, dtype: torch.dtype) -> str | None:
    """Check `kernel` against the reference of the operator `name`, a key of `ARGUMENTS` or `RECURRENT_ARGUMENTS`."""
    if name in ARGUMENTS:
        return fault(kernel, getattr(plain, name), ARGUMENTS[name], device, dtype)
    return fault(kernel, getattr(recurrent, name), RECURRENT_ARGUMENTS[name], device, dtype)


def fault(
    kernel: Callable[..., Any],
    reference: Callable[..., Any],
    make_arguments: MakeArguments,
    device: torch.device,
    dtype: torch.dtype,
) -> str | None:
    """Run two functions forward and backward on the same random inputs, and compare every output and gradient.

    Returns:
        The first line of the exception if either function raises one, or the relative error if that exceeds
        `TOLERANCE` or is NaN. None if the two agree.
    """
    try:
        kernel_results = outputs_and_gradients(kernel, make_arguments, device, dtype)
        reference_results = outputs_and_gradients(reference, make_arguments, device, dtype)
        errors = [
            (actual - expected).norm() / expected.norm()
            for actual, expected in zip(kernel_results, reference_results, strict=True)
        ]
        worst_error = torch.stack(errors).max().item()
    except Exception as failure:  # compilers and drivers raise all kinds of exceptions
        return first_line(failure)
    if worst_error <= TOLERANCE[dtype]:
        return None
    return f"it differs from plain torch by a relative {worst_error:.1e}"


@torch.enable_grad()
def outputs_and_gradients(
    function: Callable[..., Any], make_arguments: MakeArguments, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    """Return the outputs of `function` and the gradients of its inputs, in float32. Each call draws the same inputs."""
    generator = torch.Generator().manual_seed(0)
    leaves: list[Tensor] = []

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def draw(*shape: int) -> Tensor:
        leaf = noise(*shape).requires_grad_()
        leaves.append(leaf)
        return leaf.clone()  # a kernel may overwrite its input

    outputs = function(*make_arguments(draw))
    if not isinstance(outputs, tuple):
        outputs = (outputs,)
    if outputs[0].requires_grad:
        output_gradients = [noise(*output.shape).to(output.dtype) for output in outputs]
        torch.autograd.backward(outputs, output_gradients)
    results = [*outputs, *(leaf.grad for leaf in leaves)]
    return [tensor.detach().float() for tensor in results if tensor is not None]


# Sample arguments for the operators of `plain.py`.


def _rms_norm_arguments(draw: Draw) -> tuple[Any, ...]:
    states = draw(2, 9, 96)
    weight = draw(96)
    eps = 1e-6
    return states, weight, eps


def _rope_arguments(draw: Draw) -> tuple[Any, ...]:
    angles = draw(9, 16).detach().repeat(1, 2)
    query = draw(2, 9, 6, 32)
    key = draw(2, 9, 2, 32)
    return query, key, angles.cos(), angles.sin()


def _gated_activation_arguments(draw: Draw) -> tuple[Any, ...]:
    gate = draw(2, 9, 96)
    up = draw(2, 9, 96)
    return gate, up


def _joined_swiglu_arguments(draw: Draw) -> tuple[Any, ...]:
    gate_and_up = draw(9, 1, 192)
    return (gate_and_up,)


def _log_softmax_arguments(draw: Draw) -> tuple[Any, ...]:
    logits = 4 * draw(4, 9000)  # wider than one block of the kernel
    # Row 0 has three targets, of which two are the same token. Row 1 has none.
    rows = torch.tensor([0, 0, 0, 2, 3], device=logits.device)
    labels = torch.tensor([5, 8999, 5, 0, 8192], device=logits.device)
    temperature = 0.7
    with_entropy = True
    return logits, rows, labels, temperature, with_entropy


def _add_product_arguments(draw: Draw) -> tuple[Any, ...]:
    total = draw(24, 16).detach().float()
    left = draw(9, 24).detach().T
    right = draw(9, 16).detach()
    return total, left, right


ARGUMENTS: dict[str, MakeArguments] = {
    "rms_norm": _rms_norm_arguments,
    "rope": _rope_arguments,
    "swiglu": _gated_activation_arguments,
    "joined_swiglu": _joined_swiglu_arguments,
    "geglu": _gated_activation_arguments,
    "log_softmax": _log_softmax_arguments,
    "add_product": _add_product_arguments,
}


# Sample arguments for the operators of `recurrent.py`: 80 rows in three runs, each with an initial state.


def _three_runs(device: torch.device) -> Runs:
    return Runs((70, 1, 9), device, are_continued=True)


def _query_key_value_decay(draw: Draw) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    query = draw(80, 1, 32)
    key = draw(80, 1, 32)
    value = draw(80, 2, 32)
    decay = -0.1 * draw(80, 2).float().sigmoid()
    return query, key, value, decay


def _causal_conv_arguments(draw: Draw) -> tuple[Any, ...]:
    inputs = draw(80, 64)
    weight = draw(64, 4)
    bias = draw(64)
    tails = draw(3, 3, 64)
    silu = True
    return inputs, weight, bias, tails, _three_runs(inputs.device), silu


def _delta_rule_arguments(draw: Draw) -> tuple[Any, ...]:
    query, key, value, decay = _query_key_value_decay(draw)
    beta = draw(80, 2).sigmoid()
    state = draw(3, 2, 32, 32).float()
    return query, key, value, decay, beta, state, _three_runs(query.device)


def _linear_attention_arguments(draw: Draw) -> tuple[Any, ...]:
    query, key, value, decay = _query_key_value_decay(draw)
    state = draw(3, 2, 32, 32).float()
    return query, key, value, decay, state, _three_runs(query.device)


def _linear_scan_arguments(draw: Draw) -> tuple[Any, ...]:
    inputs = draw(80, 64).float()
    decay = -draw(80, 64).float().sigmoid()
    state = draw(3, 64).float()
    return inputs, decay, state, _three_runs(inputs.device)


# These kernels take long to compile, so a worker checks only the ones that its model uses.
RECURRENT_ARGUMENTS: dict[str, MakeArguments] = {
    "causal_conv": _causal_conv_arguments,
    "delta_rule": _delta_rule_arguments,
    "linear_attention": _linear_attention_arguments,
    "linear_scan": _linear_scan_arguments,
}
