"""Putting fused kernels for RMSNorm, gated MLPs and RoPE into a transformers model. `loader.py` calls `fuse`.

No model is named here. Each candidate module is run on a few random numbers, and is replaced only if it computes what
the kernel's plain torch version (`nn/kernels/plain.py`) computes.
"""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.compat.torch_modules import shallow_copy
from nemo_rl.compat.transformers_model_files import forward_with_rope, rope_function
from nemo_rl.nn.kernels import check, plain
from nemo_rl.nn.kernels.table import Kernels

type _Function = Callable[..., Any]

_MLP_PROJECTIONS = {"gate_proj", "up_proj", "down_proj"}
_MAX_MLP_WIDTH = 65_536  # in units: liger-kernel computes a whole row as one Triton block, whose size is limited


def fuse(model: nn.Module, kernels: Kernels) -> None:
    """Give each module that one of `kernels` can serve a forward that calls it, in place."""
    for module in model.modules():
        forward = _fused_norm(module, kernels) or _fused_mlp(module, kernels) or _fused_attention(module, kernels)
        if forward:
            module.forward = forward


def _fused_norm(module: Any, kernels: Kernels) -> _Function | None:
    """A fused forward if the module is an RMSNorm that scales by its weight, or by one plus its weight."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    parameter_ranks = [(name, parameter.ndim) for name, parameter in module.named_parameters()]
    if eps is None or parameter_ranks != [("weight", 1)] or not _takes_one_input(module):
        return None
    width = len(module.weight)

    def native_norm(states: Tensor, weight: Tensor) -> Tensor:
        return shallow_copy(module, parameters={"weight": weight}).forward(states)

    def make_inputs(draw: check.Draw) -> tuple[Tensor, Tensor]:
        return eps**0.5 * draw(2, 3, width), draw(width)  # small states, so that eps affects the result

    for offset in (0.0, 1.0):
        if _agree(native_norm, partial(plain.rms_norm, eps=eps, offset=offset), make_inputs):
            return partial(_run_norm, module, kernels, eps, offset)
    return None


def _run_norm(module: Any, kernels: Kernels, eps: float, offset: float, states: Tensor) -> Tensor:
    if states.dtype != module.weight.dtype:  # models differ in which of the two dtypes the result then has
        return type(module).forward(module, states)
    return kernels.rms_norm(states, module.weight, eps, offset)


def _fused_mlp(module: Any, kernels: Kernels) -> _Function | None:
    """A fused forward if the module is a SwiGLU or GeGLU MLP, and nothing more."""
    children = {name for name, _ in module.named_children()}
    if not children >= _MLP_PROJECTIONS or not _takes_one_input(module):
        return None
    if any(name.partition(".")[0] not in _MLP_PROJECTIONS for name, _ in module.named_parameters()):
        return None
    width = getattr(module.gate_proj, "out_features", None)
    if width is None or width > _MAX_MLP_WIDTH:
        return None

    # Three different functions without weights stand in for the projections, so that a mix-up is detected.
    stand_ins = {"gate_proj": torch.neg, "up_proj": torch.fliplr, "down_proj": torch.flipud}
    probe = shallow_copy(module, children=stand_ins)

    def ordinary_inputs(draw: check.Draw) -> tuple[Tensor]:
        return (draw(2, 9, 96),)

    def large_inputs(draw: check.Draw) -> tuple[Tensor]:  # to detect an MLP that clamps its activations
        return (100 * draw(2, 9, 96),)

    for activation in ("swiglu", "geglu"):
        plain_mlp = partial(_run_mlp, probe, getattr(plain, activation))
        if _agree(probe.forward, plain_mlp, ordinary_inputs) and _agree(probe.forward, plain_mlp, large_inputs):
            return partial(_run_mlp, module, getattr(kernels, activation))
    return None


def _run_mlp(module: Any, activation: _Function, states: Tensor) -> Tensor:
    return module.down_proj(activation(module.gate_proj(states), module.up_proj(states)))


def _fused_attention(module: nn.Module, kernels: Kernels) -> _Function | None:
    """A forward with the fused RoPE, if the module is an attention whose RoPE is the usual one."""
    native_rope = rope_function(module)
    if native_rope is None or not _is_usual_rope(native_rope):
        return None
    return forward_with_rope(module, partial(_run_rope, native_rope, kernels.rope))


@cache
def _is_usual_rope(native_rope: _Function) -> bool:
    """Whether a model's RoPE function computes what the plain version of the RoPE kernel does."""

    def make_inputs(draw: check.Draw) -> tuple[Tensor, ...]:
        query, key, cos, sin = check.ARGUMENTS["rope"](draw)
        return query.transpose(1, 2), key.transpose(1, 2), cos[None], sin[None]

    return _agree(native_rope, partial(_run_rope, None, plain.rope), make_inputs)


def _run_rope(native_rope: Any, kernel: _Function, /, *args: Tensor, **kwargs: Any) -> Any:
    """Call the kernel for query and key [batch, heads, rows, dim] with constant cosines and sines [1, rows, width].

    Any other call goes to the model's function.
    """
    if kwargs or len(args) != 4:
        return native_rope(*args, **kwargs)
    query, key, cos, sin = args
    if cos.shape[:-1] != (1, query.shape[2]) or cos.requires_grad:
        return native_rope(*args)
    query, key = kernel(query.transpose(1, 2), key.transpose(1, 2), cos[0], sin[0])
    return query.transpose(1, 2), key.transpose(1, 2)


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _agree(native: _Function, plain_version: _Function, make_inputs: Callable[[check.Draw], tuple[Any, ...]]) -> bool:
    """Whether two functions give the same results and gradients on the same random inputs."""
    if check.fault(native, plain_version, make_inputs, torch.device("cpu"), torch.float32):
        return False
    return torch.equal(_reach_of_a_nan(native, make_inputs), _reach_of_a_nan(plain_version, make_inputs))


def _reach_of_a_nan(function: _Function, make_inputs: Callable[[check.Draw], tuple[Any, ...]]) -> Tensor:
    """Which outputs depend on the first input value. This shows a mixing of tokens that is too faint to measure."""
    inputs = make_inputs(lambda *shape: torch.ones(shape))
    inputs[0][(0,) * inputs[0].ndim] = torch.nan
    outputs = function(*inputs)
    return (outputs[0] if isinstance(outputs, tuple) else outputs).isnan()
