"""Where each of Megatron's parameters lies in the tensors of a transformers model.

One table serves loading, streaming and checkpoints: a parameter is slices of those tensors (*pieces*), joined.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.lora import FACTORS

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")
ROPE_TYPES = ("default", "linear", "llama3", "yarn")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Rule:
    parts: tuple[str, ...]  # transformers' names, joined along the first axis
    axis: int | None = None  # that tensor parallelism splits
    by_head: bool = False  # whether the parts alternate, once per key head


_QKV = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
# Modules of a layer, each with a weight and perhaps a bias.
LAYER = {
    "input_layernorm": Rule(("input_layernorm",)),
    "self_attention.linear_qkv": Rule(_QKV, axis=0, by_head=True),
    "self_attention.q_layernorm": Rule(("self_attn.q_norm",)),
    "self_attention.k_layernorm": Rule(("self_attn.k_norm",)),
    "self_attention.linear_proj": Rule(("self_attn.o_proj",), axis=1),
    "pre_mlp_layernorm": Rule(("post_attention_layernorm",)),
    "mlp.linear_fc1": Rule(("mlp.gate_proj", "mlp.up_proj"), axis=0),
    "mlp.linear_fc2": Rule(("mlp.down_proj",), axis=1),
    "mlp.router": Rule(("mlp.gate",)),
}
# transformers stacks a layer's experts in one tensor. Naming it twice takes its two halves.
EXPERT = {
    "linear_fc1": Rule(("mlp.experts.gate_up_proj", "mlp.experts.gate_up_proj"), axis=0),
    "linear_fc2": Rule(("mlp.experts.down_proj",), axis=1),
}
OUTER = {
    "embedding.word_embeddings.weight": Rule((EMBEDDING,), axis=0),
    "decoder.final_layernorm.weight": Rule(("model.norm.weight",)),
    "output_layer.weight": Rule((HEAD,), axis=0),
}


def check_supported(config: Any) -> None:
    reason = None
    if config.model_type not in MODEL_TYPES:
        reason = f"it is a {config.model_type} model, and the mapping covers {', '.join(MODEL_TYPES)}"
    elif (rope := config.rope_parameters["rope_type"]) not in ROPE_TYPES:
        reason = f"its RoPE is {rope}"
    elif config.hidden_act != "silu":
        reason = f"its activation is {config.hidden_act}"
    else:
        names = [name for name, _ in pretrained.skeleton(config).named_parameters()]
        is_moe = pretrained.num_experts(config) > 0
        odd = r"(o|gate|up|down)_proj\.bias" + (r"|mlp\.gate_proj" if is_moe else "")
        reason = next((f"it has {name}" for name in names if re.search(odd, name)), None)
    if reason:
        raise UserError(
            f"The Megatron worker cannot train this model: {reason}. Set policy.megatron_cfg.enabled=false, "
            "and the DTensor worker will."
        )


@dataclass(frozen=True)
class TensorSlice:
    name: str
    index: tuple[slice, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(part.stop - part.start for part in self.index)


@dataclass(frozen=True)
class ParameterMap:
    """The slices of transformers' tensors that make up one parameter of this rank."""

    shape: torch.Size
    pieces: tuple[TensorSlice, ...]
    groups: int
    is_split: bool  # by tensor parallelism
    is_expert: bool

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        rows = interleave([part.reshape(-1, *self.shape[1:]) for part in parts], self.groups, dim=0)
        # The last rank's share of a vocabulary may be short.
        return torch.cat([rows, rows.new_zeros(self.shape[0] - len(rows), *self.shape[1:])])

    def split(self, tensor: Tensor) -> list[Tensor]:
        rows = [piece.shape[-len(self.shape)] for piece in self.pieces]
        parts = tensor[: sum(rows)].unflatten(0, (self.groups, -1)).split([n // self.groups for n in rows], 1)
        return [part.reshape(piece.shape) for part, piece in zip(parts, self.pieces, strict=True)]


def interleave(parts: Sequence[Tensor], groups: int, dim: int) -> Tensor:
    return torch.cat([part.unflatten(dim, (groups, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)


@dataclass(frozen=True)
class RankPosition:
    """This rank's place on the tensor, pipeline and expert axes, which decides its part of the model."""

    tensor_rank: int
    tensor_size: int
    first_layer: int
    first_expert: int
    key_heads: int  # on this rank
    tied: bool

    def layer_prefix(self, local_layer: int | str) -> str:
        return f"model.layers.{self.first_layer + int(local_layer)}."


def map_parameter(
    name: str, shape: torch.Size, shapes: Mapping[str, torch.Size], position: RankPosition
) -> ParameterMap:
    """Map one of Megatron's parameters. `shapes` are those of the transformers model's tensors, adapters included."""
    rule, expert = _rule(name, position)
    pieces = []
    for number, part in enumerate(rule.parts):
        part = EMBEDDING if part == HEAD and position.tied else part
        index = [slice(0, size) for size in shapes[part]]
        if expert is not None:
            rows = shapes[part][1] // len(rule.parts)
            index[:2] = slice(expert, expert + 1), slice(number * rows, (number + 1) * rows)
        if rule.axis is not None:
            whole = index[axis := rule.axis + (expert is not None)]
            size = -(-(whole.stop - whole.start) // position.tensor_size)
            start = whole.start + position.tensor_rank * size
            index[axis] = slice(start, min(start + size, whole.stop))
        pieces.append(TensorSlice(part, tuple(index)))
    groups = position.key_heads if rule.by_head else 1
    return ParameterMap(shape, tuple(pieces), groups, rule.axis is not None, expert is not None)


def _rule(name: str, position: RankPosition) -> tuple[Rule, int | None]:
    """Find a parameter's rule, with full tensor names, and its expert's number if it belongs to an expert."""
    if name in OUTER:
        return OUTER[name], None
    _, _, layer, inner = name.split(".", 3)
    prefix = position.layer_prefix(layer)
    if match := re.fullmatch(r"mlp\.experts\.local_experts\.(\d+)\.(\w+)\.weight", inner):
        rule = EXPERT[match[2]]
        return Rule(tuple(prefix + part for part in rule.parts), rule.axis), position.first_expert + int(match[1])
    if match := re.fullmatch(r"(.+)\.adapter\.(down|up)\.(\d+)", inner):
        rule, is_up = LAYER[match[1]], match[2] == "up"
        # The factor on the side that the layer is split on is split with it.
        axis = rule.axis if is_up == (rule.axis == 0) else None
        return Rule((prefix + rule.parts[int(match[3])] + FACTORS[is_up],), axis), None
    module, _, kind = inner.rpartition(".")
    rule = LAYER[module]
    return Rule(tuple(f"{prefix}{part}.{kind}" for part in rule.parts), rule.axis, rule.by_head), None
