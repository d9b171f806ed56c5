"""The dense Qwen3.5 models on the Megatron worker. Each layer has either gated attention or a gated delta net."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.families.base import Family, interleaved_rope_axes
from nemo_rl.policy.megatron.layers.attention import Attention
from nemo_rl.policy.megatron.layers.convolution import CausalConv
from nemo_rl.policy.megatron.layers.decoder import Block, PackedInputs


class Qwen35(Family):
    """A hybrid decoder, whose `layer_types` say which layers have a gated delta net in place of attention."""

    model_types = ("qwen3_5_text",)
    norm_offset = 1.0
    recurrent_kernels = ("causal_conv", "delta_rule")

    def blocks(self, build: LayerBuilder, layer: int) -> list[Block]:
        mixer: nn.Module
        if self.hf_config.layer_types[layer] == "linear_attention":
            mixer = DeltaNet(build.under("linear_attn"), self.hf_config)
        else:
            mixer = GatedAttention(build.under("self_attn"), self.head_dim())
        return [
            Block(build.norm("input_layernorm"), mixer),
            Block(build.norm("post_attention_layernorm"), self.mlp(build.under("mlp"))),
        ]

    def head_counts(self) -> dict[str, int]:
        return super().head_counts() | {"key heads of the delta net": self.hf_config.linear_num_key_heads}

    def rotary_width(self) -> int:
        return int(self.head_dim() * self.hf_config.rope_parameters.get("partial_rotary_factor", 1))

    def rope_axes(self) -> Tensor:
        counts = self.hf_config.rope_parameters.get("mrope_section", (11, 11, 10))
        return interleaved_rope_axes(counts, self.rotary_width() // 2)


class DeltaNet(nn.Module):
    """A gated delta net on the packed convolution and delta rule. Tensor parallelism splits its heads."""

    def __init__(self, build: LayerBuilder, hf_config: Any) -> None:
        super().__init__()
        self.kernels = build.kernels
        self._key_dim = hf_config.linear_key_head_dim
        self._value_dim = hf_config.linear_value_head_dim
        key_channels = hf_config.linear_num_key_heads * self._key_dim
        convolved = (key_channels, key_channels, hf_config.linear_num_value_heads * self._value_dim)
        self.in_proj = build.column_linear(
            "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a", sections={"in_proj_qkv": convolved}
        )
        self.conv = CausalConv(build.under("conv1d"), hf_config.hidden_act, sections=convolved)
        self.step_bias = build.parameter("dt_bias", split_axis=0)
        self.log_rates = build.parameter("A_log", split_axis=0)
        self.norm = build.norm("norm", of_heads=True, offset=0.0)
        self.out_proj = build.row_linear("out_proj")

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        *convolved_sizes, gate_size, heads, _ = self.in_proj.sizes
        unconvolved, gate, beta, step = self.in_proj(hidden).split([sum(convolved_sizes), gate_size, heads, heads], 1)
        query, key, value = self.conv(unconvolved, pack).split(convolved_sizes, 1)
        query = query.unflatten(1, (-1, self._key_dim))
        key = key.unflatten(1, (-1, self._key_dim))
        value = value.unflatten(1, (-1, self._value_dim))
        log_decay = -self.log_rates.float().exp() * softplus(step.float() + self.step_bias)
        output = pack.recurrences.delta_rule(query, key, value, log_decay, beta.sigmoid())
        # SwiGLU's backward overwrites the gate, which must not stay a view of the projection even if it has one row.
        gate = gate.clone(memory_format=torch.contiguous_format)
        return self.out_proj(self.kernels.swiglu(gate, self.norm(output).flatten(1)))


class GatedAttention(Attention):
    """Attention whose `q_proj` gives each head a query, and then a gate for its output."""

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        queries_and_gates, key, value = self.project(hidden)
        query, gate = queries_and_gates.unflatten(1, (-1, 2)).unbind(2)
        output = self.attend(query, key, value, pack) * torch.sigmoid(gate)
        return self.o_proj(output.flatten(1))
