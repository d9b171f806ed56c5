"""Putting the fused kernels into a transformers model.

No model is named here. A module's own code is run on a few numbers, and replaced only if it computes a plain twin.
"""

import copy
import inspect
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.nn.kernels import check, plain
from nemo_rl.nn.kernels.table import Kernels

_ROPE = "apply_rotary_pos_emb"  # transformers' name for it, in each model's own file
_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
_WIDEST = 65_536  # liger-kernel takes a row as one block


def fuse(model: nn.Module, kernels: Kernels) -> None:
    for module in model.modules():
        if forward := _norm(module, kernels) or _gated_mlp(module, kernels) or _attention(module, kernels):
            module.forward = forward


def _norm(module: Any, kernels: Kernels) -> Callable[..., Tensor] | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if eps is None or [(name, own.ndim) for name, own in module.named_parameters()] != [("weight", 1)]:
        return None
    if len(inspect.signature(module.forward).parameters) != 1:
        return None

    def own(states: Tensor, weight: Tensor) -> Tensor:
        return _with(module, _parameters={"weight": weight}).forward(states)

    width = len(module.weight)
    for offset in (0.0, 1.0):
        twin = partial(plain.rms_norm, eps=eps, offset=offset)
        if _computes(own, twin, lambda draw: (eps**0.5 * draw(2, 3, width), draw(width))):  # small, so that eps shows
            return partial(_run_norm, module, kernels, eps, offset)
    return None


def _run_norm(module: Any, kernels: Kernels, eps: float, offset: float, states: Tensor) -> Tensor:
    if states.dtype != module.weight.dtype:  # the result's dtype is then the model's own choice
        return type(module).forward(module, states)
    return kernels.rms_norm(states, module.weight, eps, offset)


def _gated_mlp(module: Any, kernels: Kernels) -> Callable[..., Tensor] | None:
    if not {*_PROJECTIONS} <= module._modules.keys() or len(inspect.signature(module.forward).parameters) != 1:
        return None
    if any(name.partition(".")[0] not in _PROJECTIONS for name, _ in module.named_parameters()):
        return None
    if getattr(module.gate_proj, "out_features", _WIDEST + 1) > _WIDEST:
        return None

    stand_ins = {"gate_proj": torch.neg, "up_proj": torch.fliplr, "down_proj": torch.flipud}
    probe = _with(module, _modules=module._modules | stand_ins)
    inputs = (lambda draw: (draw(2, 9, 96),), lambda draw: (100 * draw(2, 9, 96),))  # large, so that a clamp shows
    for name in ("swiglu", "geglu"):
        twin = partial(_run_mlp, probe, getattr(plain, name))
        if all(_computes(probe.forward, twin, arguments) for arguments in inputs):
            return partial(_run_mlp, module, getattr(kernels, name))
    return None


def _run_mlp(module: Any, activation: Callable[..., Tensor], states: Tensor) -> Tensor:
    return module.down_proj(activation(module.gate_proj(states), module.up_proj(states)))


def _attention(module: nn.Module, kernels: Kernels) -> Callable[..., Any] | None:
    source = sys.modules.get(type(module).__module__)
    if source and "Attention" in type(module).__name__ and _is_rope(own := getattr(source, _ROPE, None)):
        return partial(_run_attention, module.forward, source, partial(_run_rope, own, kernels.rope))
    return None


@cache
def _is_rope(own: Any) -> bool:
    def arguments(draw: check.Draw) -> tuple[Tensor, ...]:
        query, key, cos, sin = check.ARGUMENTS["rope"](draw)
        return query.transpose(1, 2), key.transpose(1, 2), cos[None], sin[None]

    return _computes(own, partial(_run_rope, None, plain.rope), arguments)


def _run_attention(forward: Callable[..., Any], source: ModuleType, rope: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The function is a global of the model's file, so it is replaced for this call alone."""
    own, vars(source)[_ROPE] = vars(source)[_ROPE], rope
    try:
        return forward(*args, **kwargs)
    finally:
        vars(source)[_ROPE] = own


def _run_rope(own: Any, rope: Callable[..., Any], /, *args: Tensor, **kwargs: Any) -> Any:
    """Query and key are [batch, heads, rows, dim], and the usual cosines and sines [1, rows, width]."""
    if kwargs or len(args) != 4 or args[2].shape[:-1] != (1, args[0].shape[2]) or args[2].requires_grad:
        return own(*args, **kwargs)
    query, key, cos, sin = args
    query, key = rope(query.transpose(1, 2), key.transpose(1, 2), cos[0], sin[0])
    return query.transpose(1, 2), key.transpose(1, 2)


def _computes(own: Any, twin: Callable[..., Any], arguments: Callable[[check.Draw], tuple[Any, ...]]) -> bool:
    return check.fault(own, twin, arguments, torch.device("cpu"), torch.float32) is None


def _with(module: nn.Module, **fields: Any) -> Any:
    changed = copy.copy(module)
    vars(changed).update(fields)
    return changed
