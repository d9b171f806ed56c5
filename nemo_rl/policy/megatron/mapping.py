"""Where each of Megatron's parameters lies in the tensors of a transformers model.

One table serves loading, streaming and checkpoints: a parameter is slices of those tensors (*pieces*), joined.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import prod
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.lora import FACTORS
from nemo_rl.nn.reward_head import SCORE_WEIGHT
from nemo_rl.nn.weight_files import Box, shape_of

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_text")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Rule:
    parts: tuple[str, ...]  # transformers' names, joined along the first axis
    axis: int | None = None  # that tensor parallelism splits
    by_head: bool = False  # whether the parts alternate, once per key head


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
_DELTA_NET = tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
# Modules of a layer, each with a weight and perhaps a bias.
LAYER = {
    "input_layernorm": Rule(("input_layernorm",)),
    "self_attention.linear_qkv": Rule(_QKV, axis=0, by_head=True),
    "self_attention.q_layernorm": Rule(("self_attn.q_norm",)),
    "self_attention.k_layernorm": Rule(("self_attn.k_norm",)),
    "self_attention.linear_proj": Rule(("self_attn.o_proj",), axis=1),
    "self_attention.in_proj": Rule(_DELTA_NET, axis=0),
    "self_attention.conv1d": Rule(("linear_attn.conv1d",), axis=0),
    "self_attention.out_norm": Rule(("linear_attn.norm",)),
    "self_attention.out_proj": Rule(("linear_attn.out_proj",), axis=1),
    "pre_mlp_layernorm": Rule(("post_attention_layernorm",)),
    "mlp.linear_fc1": Rule(("mlp.gate_proj", "mlp.up_proj"), axis=0),
    "mlp.linear_fc2": Rule(("mlp.down_proj",), axis=1),
    "mlp.router": Rule(("mlp.gate",)),
}
# Parameters of a layer that are no module's weight or bias.
BARE = {
    "self_attention.A_log": Rule(("linear_attn.A_log",), axis=0),
    "self_attention.dt_bias": Rule(("linear_attn.dt_bias",), axis=0),
    "mlp.experts.gate_up_proj": Rule(("mlp.experts.gate_up_proj",), axis=1),
    "mlp.experts.down_proj": Rule(("mlp.experts.down_proj",), axis=2),
}
OUTER = {
    "embedding.word_embeddings.weight": Rule((EMBEDDING,), axis=0),
    "decoder.final_layernorm.weight": Rule(("model.norm.weight",)),
    "output_layer.weight": Rule((HEAD,), axis=0),
    SCORE_WEIGHT: Rule((SCORE_WEIGHT,)),
}


def check_supported(config: Any) -> None:
    reason, text = None, config.get_text_config()
    if config.model_type not in MODEL_TYPES:
        reason = f"it is a {config.model_type} model, and the mapping covers {', '.join(MODEL_TYPES)}"
    elif (rope := text.rope_parameters["rope_type"]) not in ROPE_TYPES:
        reason = f"its RoPE is {rope}"
    elif text.hidden_act != "silu":
        reason = f"its activation is {text.hidden_act}"
    else:
        names = [own for own, _ in pretrained.meta_model(config).named_parameters()]
        is_moe = pretrained.num_experts(config) > 0
        odd = r"(o|gate|up|down)_proj\.bias" + (r"|mlp\.gate_proj" if is_moe else "")
        reason = next((f"it has {own}" for own in names if re.search(odd, own)), None)
    if reason:
        raise refusal(reason)


def refusal(reason: str) -> UserError:
    return UserError(
        f"The Megatron worker cannot train this model: {reason}. Set policy.megatron_cfg.enabled=false, "
        "and the DTensor worker will."
    )


@dataclass(frozen=True)
class TensorSlice:
    name: str
    index: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.index)


@dataclass(frozen=True)
class ParameterMap:
    """The slices of transformers' tensors that make up one parameter of this rank."""

    shape: torch.Size
    pieces: tuple[TensorSlice, ...]
    groups: int
    is_split: bool  # by tensor parallelism
    is_expert: bool  # then its first axis is the experts, and the pieces are joined along the second

    def slices(self, span: slice) -> Iterator[tuple[TensorSlice, slice]]:
        """What a span of the flattened parameter holds, and where in the span. A vocabulary's padding is left out."""
        count, at = self.shape[0] if self.is_expert and self.pieces[1:] else self.groups, 0
        for number, piece in product(range(count), self.pieces):
            rows = piece.shape[0] // count
            start = piece.index[0].start + number * rows
            run = slice(start, start + rows), *piece.index[1:]
            first, at = at, at + prod(shape_of(run))
            place = max(first, span.start)
            for box in _boxes(run, place - first, min(at, span.stop) - first):
                begin, place = place - span.start, place + prod(shape_of(box))
                yield TensorSlice(piece.name, box), slice(begin, place - span.start)

    def split(self, tensor: Tensor) -> list[Tensor]:
        dim = int(self.is_expert)
        sizes = [piece.shape[dim] for piece in self.pieces]
        return separate(tensor.narrow(dim, 0, sum(sizes)), sizes, self.groups, dim)


def _boxes(box: Box, start: int, stop: int) -> Iterator[Box]:
    """The values from `start` to `stop` of a flattened box, in order, as a few boxes."""
    size = prod(shape_of(box[1:]))
    while start < stop:
        row, offset = divmod(start, size)
        first, rows = box[0].start + row, 0 if offset else (stop - start) // size
        if rows:
            yield slice(first, first + rows), *box[1:]
        else:
            yield from (
                (slice(first, first + 1), *own) for own in _boxes(box[1:], offset, min(size, stop - row * size))
            )
        start = (row + (rows or 1)) * size


@dataclass(frozen=True)
class Parts:
    """The transformers layers that one of Megatron's linear layers fuses."""

    rows: list[int]  # each one's number of outputs on this rank
    groups: int
    by_output: bool  # whether tensor parallelism splits the outputs, or the inputs
    chosen: list[int]  # those that get an adapter, or run in FP8


def interleave(parts: Sequence[Tensor], groups: int, dim: int) -> Tensor:
    return torch.cat([part.unflatten(dim, (groups, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)


def separate(joined: Tensor, sizes: Sequence[int], groups: int, dim: int) -> list[Tensor]:
    """Undo `interleave` of parts with these sizes."""
    parts = joined.unflatten(dim, (groups, -1)).split([size // groups for size in sizes], dim + 1)
    return [part.flatten(dim, dim + 1) for part in parts]


@dataclass(frozen=True)
class RankPosition:
    """This rank's place on the tensor, pipeline and expert axes, which decides its part of the model."""

    tensor_rank: int
    tensor_size: int
    first_layer: int
    experts: slice
    key_heads: int  # on this rank
    tied: bool
    delta_net_keys: int  # the channels of all of a delta net's keys

    def layer_prefix(self, local_layer: int | str) -> str:
        return f"model.layers.{self.first_layer + int(local_layer)}."

    def groups(self, rule: Rule) -> int:
        return self.key_heads if rule.by_head else 1


def map_parameter(
    name: str, shape: torch.Size, shapes: Mapping[str, torch.Size], position: RankPosition
) -> ParameterMap:
    """Map one of Megatron's parameters. `shapes` are those of the transformers model's tensors, adapters included."""
    rule, is_expert = _rule(name, position), ".experts." in name
    pieces = []
    for part in rule.parts:
        part = EMBEDDING if part == HEAD and position.tied else part
        index = [slice(0, size) for size in shapes[part]]
        if is_expert:
            index[0] = position.experts
        if rule.axis is None:
            pieces.append(TensorSlice(part, tuple(index)))
            continue
        for first, end in pairwise(_sections(part, shapes[part][rule.axis], position)):
            size = -(-(end - first) // position.tensor_size)
            start = first + position.tensor_rank * size
            index[rule.axis] = slice(min(start, end), min(start + size, end))
            pieces.append(TensorSlice(part, tuple(index)))
    return ParameterMap(shape, tuple(pieces), position.groups(rule), rule.axis is not None, is_expert)


def _sections(name: str, size: int, position: RankPosition) -> tuple[int, ...]:
    """The bounds of the maps that transformers joins along a tensor's split axis. Each is split by itself."""
    if ".in_proj_qkv." in name or ".conv1d." in name:
        return 0, position.delta_net_keys, 2 * position.delta_net_keys, size
    return (0, size // 2, size) if name.endswith(".gate_up_proj") else (0, size)


def _rule(name: str, position: RankPosition) -> Rule:
    """Find a parameter's rule, with full tensor names."""
    if name in OUTER:
        return OUTER[name]
    _, _, layer, inner = name.split(".", 3)
    prefix = position.layer_prefix(layer)
    if inner in BARE:
        return Rule((prefix + BARE[inner].parts[0],), BARE[inner].axis)
    if match := re.fullmatch(r"(.+)\.adapter\.(down|up)\.(\d+)", inner):
        rule, is_up = LAYER[match[1]], match[2] == "up"
        # The factor on the side that the layer is split on is split with it.
        axis = rule.axis if is_up == (rule.axis == 0) else None
        return Rule((prefix + rule.parts[int(match[3])] + FACTORS[is_up],), axis)
    module, _, kind = inner.rpartition(".")
    rule = LAYER[module]
    return Rule(tuple(f"{prefix}{part}.{kind}" for part in rule.parts), rule.axis, rule.by_head)
