"""Our convolution and recurrences in place of transformers' own, while a pack is being computed.

transformers gives every model's file the same few functions, and a layer looks them up there when it runs. So no
model is named here: each function that a model's files have is wrapped, once, and outside a pack does what it did.
"""

import inspect
import sys
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from transformers.activations import ACT2FN

from nemo_rl.nn.recurrent import Recurrences
from nemo_rl.packing.layout import Layout
from nemo_rl.packing.segments import Segments


class CannotPack(Exception):
    """The model asks for something that the packed operators do not do."""


@dataclass(frozen=True)
class Pack:
    """The microbatch that is being computed."""

    layout: Layout
    recurrences: Recurrences
    _segments: dict[int | None, Segments] = field(default_factory=dict)

    def segments(self, chunk: int | None) -> Segments:
        """On the device; with `chunk`, for attention that starts anew after so many positions."""
        if chunk not in self._segments:
            whole = self.layout.segments
            assert whole is not None
            self._segments[chunk] = (whole.in_chunks(chunk) if chunk else whole).to(self.recurrences.forest.device)
        return self._segments[chunk]


# Not all layers pass their arguments on to their operators.
PACK: ContextVar[Pack | None] = ContextVar("pack", default=None)


def install_operators(model: nn.Module) -> None:
    for names in _namespaces(model):
        for name in _OPERATORS.keys() & names.keys():
            if not hasattr(names[name], "is_wrapped"):
                names[name] = _wrapped(names[name], _OPERATORS[name][0])


def kernels_of(model: nn.Module) -> list[str]:
    """The fields of `Kernels` that this model's convolutions and recurrences need."""
    found = {_OPERATORS[name][1] for names in _namespaces(model) for name in _OPERATORS.keys() & names.keys()}
    return sorted(filter(None, found))


def _namespaces(model: nn.Module) -> list[dict[str, Any]]:
    files = {type(module).__module__ for module in model.modules()}
    return [vars(sys.modules[name]) for name in files if name.startswith("transformers.models.")]


def _wrapped(own: Callable[..., Any], packed: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable
    def operator(*args: Any, **kwargs: Any) -> Any:
        if pack := PACK.get():
            return packed(pack.recurrences, *args, **kwargs)
        # transformers prefers a package's kernel to its own code, but that rounds too much for the self-check.
        is_exact = bool(args) and getattr(args[0], "dtype", None) == torch.float32
        return (inspect.unwrap(own) if is_exact else own)(*args, **kwargs)

    vars(operator)["is_wrapped"] = True
    return operator


def _conv(
    ours: Recurrences, inputs: Tensor, weight: Tensor, bias: Tensor | None = None, activation: Any = None, **_: Any
) -> Tensor:  # [1, channels, rows], as are the inputs
    is_silu = activation in ("silu", "swish")
    outputs = ours.conv(_rows(inputs).T.to(weight.dtype), weight, bias, is_silu).T[None]
    return (outputs if is_silu or activation is None else ACT2FN[activation](outputs)).to(inputs.dtype)


def _delta_rule(
    ours: Recurrences, *states: Tensor, g: Tensor, beta: Tensor, use_qk_l2norm_in_kernel: bool = False, **_: Any
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise CannotPack("its delta rule does not normalise its keys")
    return ours.delta_rule(*map(_rows, (*states, g, beta)))[None], None


def _mamba2(
    ours: Recurrences,
    inputs: Tensor,  # [1, rows, heads, dim]
    step: Tensor,  # [1, rows, heads]
    rates: Tensor,  # [heads], as is D
    key: Tensor,  # [1, rows, groups, state dim], as is query
    query: Tensor,
    *,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    inputs, step = _rows(inputs), _step(_rows(step), dt_bias, dt_softplus).clamp(*dt_limit)
    outputs = ours.mamba2(_rows(query), _rows(key), inputs * step[..., None].to(inputs.dtype), step * rates)
    return (outputs if D is None else torch.addcmul(outputs, inputs, D[:, None].to(inputs.dtype)))[None]


def _mamba(
    ours: Recurrences,
    inputs: Tensor,  # [1, channels, rows], as are step and z
    step: Tensor,
    rates: Tensor,  # [channels, state dim]
    key: Tensor,  # [1, state dim, rows], as is query
    query: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    inputs, step, key, query = (_rows(own).T for own in (inputs, step, key, query))
    outputs = ours.mamba(query, key, inputs, _step(step, delta_bias, delta_softplus), rates)
    outputs = (outputs if D is None else torch.addcmul(outputs, inputs, D.to(inputs.dtype))).T[None]
    return outputs if z is None else outputs * silu(z)


def _step(step: Tensor, bias: Tensor | None, is_softened: bool) -> Tensor:
    step = step.float() if bias is None else step.float() + bias
    return softplus(step) if is_softened else step


def _rows(batch: Tensor) -> Tensor:
    if len(batch) != 1:
        raise CannotPack("its recurrent layers rearrange their tokens")
    return batch.squeeze(0)


# By transformers' name: our function, and the kernel that it runs.
_OPERATORS: dict[str, tuple[Callable[..., Any], str | None]] = {
    "causal_conv1d_fn": (_conv, "causal_conv"),
    "torch_chunk_gated_delta_rule": (_delta_rule, "delta_rule"),
    "mamba2_chunk_scan": (_mamba2, "linear_attention"),
    "mamba_selective_scan": (_mamba, "linear_scan"),
    # A pack has no padding to hide, and transformers would wait for the GPU to find that out.
    "create_recurrent_attention_mask": (lambda *_, **__: None, None),
}
