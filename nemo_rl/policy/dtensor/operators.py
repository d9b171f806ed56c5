"""The operators that mix tokens, in the forms that keep packed sequences apart: attention, convolution, recurrences.

A *pack* is one row that holds many sequences, whose common prefixes are stored once. All other layers treat tokens
separately, so a transformers model computes a pack correctly once these operators replace the model's versions.
No model is named here: attention is registered with transformers, and the other operators replace functions that every
model's file defines under the same names. `PackedModel` installs them, and sets `CURRENT_PACK` for each forward.
"""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import silu, softplus
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.activations import ACT2FN

from nemo_rl.base.upload import upload
from nemo_rl.compat.transformers_model_files import defines_function, wrap_function
from nemo_rl.nn.attention import attend
from nemo_rl.nn.recurrent import Recurrences
from nemo_rl.packing.layout import Layout
from nemo_rl.packing.segments import ImageBlock, Segments

PACKED_ATTENTION = "nemo_rl_packed"  # the name for `model.set_attn_implementation`

# Whether the tokens of an image also attend to its later tokens: in no layer, in all, or in those with a window.
type ImageAttention = Literal["causal", "bidirectional", "bidirectional in sliding windows"]


class CannotPack(Exception):
    """The model asks for something that the packed operators do not do. The self-check then falls back to padding."""


@dataclass(frozen=True)
class Pack:
    """The packed microbatch that is being computed."""

    layout: Layout
    recurrences: Recurrences
    is_fused: bool  # whether the model runs the fused kernels
    image_attention: ImageAttention = "causal"
    _segments_by_chunk_size: dict[int | None, Segments] = field(default_factory=dict)

    def segments(self, chunk_size: int | None) -> Segments:
        """Attention's segments, on the device. With `chunk_size`, attention starts anew after that many positions."""
        if chunk_size not in self._segments_by_chunk_size:
            segments = self.layout.segments
            assert segments is not None
            if chunk_size:
                segments = segments.in_chunks(chunk_size)
            self._segments_by_chunk_size[chunk_size] = segments.to(self.recurrences.forest.device)
        return self._segments_by_chunk_size[chunk_size]

    def image_blocks(self, sliding_window: int | None) -> list[ImageBlock]:
        """The runs of rows that attend in both directions in a layer with this window, on the device."""
        if self.image_attention == "causal" or (self.image_attention != "bidirectional" and not sliding_window):
            return []
        return self._image_blocks

    @cached_property
    def _image_blocks(self) -> list[ImageBlock]:
        return [block.to(self.recurrences.forest.device) for block in self.layout.image_blocks]


# A context variable, because not all of transformers' layers pass extra arguments on to their operators.
CURRENT_PACK: ContextVar[Pack | None] = ContextVar("pack", default=None)


def install_operators(model: nn.Module) -> None:
    """Make the model's convolutions and recurrences use the packed forms while `CURRENT_PACK` is set."""
    for name, operator in _OPERATORS.items():
        wrap_function(model, name, partial(_switching_to, operator.packed_form))


def recurrent_kernels_of(model: nn.Module) -> list[str]:
    """The fields of `Kernels` that this model's convolutions and recurrences need."""
    used = [operator for name, operator in _OPERATORS.items() if defines_function(model, name)]
    return sorted({operator.kernel for operator in used if operator.kernel})


# Attention


@dataclass(frozen=True)
class _LocalMask:
    """What a layer gets in place of a sliding-window or chunked attention mask."""

    size: int
    is_chunked: bool = False

    def __getitem__(self, index: tuple[slice, ...]) -> "_LocalMask":
        """Allow only a slice that keeps everything, which is how Gemma 4 slices its masks here."""
        if any(axis.start or axis.stop is not None for axis in index):
            raise CannotPack("it cuts its attention mask")
        return self


def _describe_mask(*, local_size: int | None = None, config: Any = None, **_: Any) -> _LocalMask | None:
    """Stand in for transformers' mask builder: build none, and only tell each layer the size of its window or chunk."""
    if local_size is None:
        return None
    return _LocalMask(local_size, is_chunked=local_size == getattr(config, "attention_chunk_size", None))


@torch.compiler.disable
def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, rows, dim], as are key and value
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # attention sinks
    position_ids: Tensor | None = None,  # named so that it is not among the extras
    **extras: Any,
) -> tuple[Tensor, None]:
    """Packed attention, with the signature of transformers' attention functions. Returns [1, rows, heads, dim]."""
    pack = CURRENT_PACK.get()
    assert pack is not None
    # Unknown variants may only show beyond the length of the self-check's probe, so they are refused here.
    if unknown := [name for name, extra in extras.items() if isinstance(extra, Tensor)]:
        raise CannotPack(f"its attention takes {', '.join(unknown)}")
    chunk_size = _chunk_size(attention_mask, sliding_window)
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _rescale_by_position(module, query, pack.layout.positions[0])
    segments = pack.segments(chunk_size)
    context = pack.recurrences.context
    blocks = pack.image_blocks(sliding_window)
    output = attend(
        query, key, value, segments, scaling, sliding_window, softcap, context, s_aux, pack.is_fused, blocks
    )
    return output[None], None


def _chunk_size(mask: object, sliding_window: int | None) -> int | None:
    """The size of a layer's attention chunks, if it has any. Raises CannotPack for a mask of an unknown kind."""
    if sliding_window:
        if isinstance(mask, _LocalMask) and mask == _LocalMask(sliding_window):
            return None
    elif mask is None:
        return None
    elif isinstance(mask, _LocalMask) and mask.is_chunked:
        return mask.size
    raise CannotPack("its attention mask is not causal, chunked or a declared sliding window")


def _rescale_by_position(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Correct Llama 4's scaling of each query by its position, for which the model took the row's index in the pack."""

    def scale_at(indices: Tensor) -> Tensor:
        return 1 + module.attn_scale * ((indices + 1) // module.floor_scale).log1p()

    correction = scale_at(positions) / scale_at(torch.arange(len(positions)))
    if (correction == 1).all():  # true unless the pack is long
        return query
    return (query * upload(correction, query.device)[:, None, None]).to(query.dtype)


AttentionInterface.register(PACKED_ATTENTION, _attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _describe_mask)


# Convolutions and recurrences. After `recurrences`, each takes the arguments of the function that it replaces.


def _switching_to(packed_form: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function that calls `packed_form` inside a pack, and transformers' `original` outside."""

    @torch.compiler.disable
    def operator(*args: Any, **kwargs: Any) -> Any:
        if pack := CURRENT_PACK.get():
            return packed_form(pack.recurrences, *args, **kwargs)
        # transformers' decorator prefers an installed kernel to the plain code, which rounds too much for the
        # self-check's comparison in float32.
        is_float32 = bool(args) and getattr(args[0], "dtype", None) == torch.float32
        function = inspect.unwrap(original) if is_float32 else original
        return function(*args, **kwargs)

    return operator


def _conv(
    recurrences: Recurrences,
    inputs: Tensor,  # [1, channels, rows], as is the result
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    **_: Any,
) -> Tensor:
    is_silu = activation in ("silu", "swish")  # which the convolution's kernel applies itself
    outputs = recurrences.conv(_only_row(inputs).T.to(weight.dtype), weight, bias, is_silu).T[None]
    if activation is not None and not is_silu:
        outputs = ACT2FN[activation](outputs)
    return outputs.to(inputs.dtype)


def _delta_rule(
    recurrences: Recurrences,
    *query_key_value: Tensor,  # each [1, rows, heads, dim]
    g: Tensor,  # [1, rows, heads]: the log of the decay
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    if not use_qk_l2norm_in_kernel:
        raise CannotPack("its delta rule does not normalise its keys")
    inputs = [_only_row(tensor) for tensor in (*query_key_value, g, beta)]
    return recurrences.delta_rule(*inputs)[None], None


def _mamba2(
    recurrences: Recurrences,
    inputs: Tensor,  # [1, rows, heads, dim]
    step: Tensor,  # [1, rows, heads]
    rates: Tensor,  # [heads], as is D
    key: Tensor,  # [1, rows, groups, state dim], as is query
    query: Tensor,
    *,
    D: Tensor | None = None,  # the weight of the skip connection
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, torch.inf),
    **_: Any,
) -> Tensor:
    """The packed form of Mamba-2's scan. `step` is the paper's dt, `rates` its A, `key` its B and `query` its C."""
    inputs = _only_row(inputs)
    step = _step_size(_only_row(step), dt_bias, dt_softplus).clamp(*dt_limit)
    value = inputs * step[..., None].to(inputs.dtype)
    outputs = recurrences.mamba2(_only_row(query), _only_row(key), value, step * rates)
    if D is not None:
        outputs = torch.addcmul(outputs, inputs, D[:, None].to(inputs.dtype))
    return outputs[None]


def _mamba(
    recurrences: Recurrences,
    inputs: Tensor,  # [1, channels, rows], as are step and z
    step: Tensor,
    rates: Tensor,  # [channels, state dim]
    key: Tensor,  # [1, state dim, rows], as is query
    query: Tensor,
    D: Tensor | None = None,  # the weight of the skip connection
    z: Tensor | None = None,  # the gate
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    **_: Any,
) -> Tensor:
    """The packed form of Mamba's scan. `step` is the paper's delta, `rates` its A, `key` its B and `query` its C."""
    inputs, step, key, query = (_only_row(tensor).T for tensor in (inputs, step, key, query))
    outputs = recurrences.mamba(query, key, inputs, _step_size(step, delta_bias, delta_softplus), rates)
    if D is not None:
        outputs = torch.addcmul(outputs, inputs, D.to(inputs.dtype))
    outputs = outputs.T[None]
    return outputs if z is None else outputs * silu(z)


def _no_padding_mask(*_: Any, **__: Any) -> None:
    """Build no mask for recurrent layers.

    A pack has no padding to hide, and transformers would wait for the GPU to find that out.
    """


def _step_size(step: Tensor, bias: Tensor | None, with_softplus: bool) -> Tensor:
    step = step.float() if bias is None else step.float() + bias
    return softplus(step) if with_softplus else step


def _only_row(tensor: Tensor) -> Tensor:
    """Drop the batch axis, which has length 1 in a pack."""
    if len(tensor) != 1:
        raise CannotPack("its recurrent layers rearrange their tokens")
    return tensor.squeeze(0)


@dataclass(frozen=True)
class _Operator:
    packed_form: Callable[..., Any]
    kernel: str | None  # the field of `Kernels` that it runs


# By the name of the function in transformers' model files.
_OPERATORS = {
    "causal_conv1d_fn": _Operator(_conv, "causal_conv"),
    "torch_chunk_gated_delta_rule": _Operator(_delta_rule, "delta_rule"),
    "mamba2_chunk_scan": _Operator(_mamba2, "linear_attention"),
    "mamba_selective_scan": _Operator(_mamba, "linear_scan"),
    "create_recurrent_attention_mask": _Operator(_no_padding_mask, None),
}
