"""The dense Qwen3.5 models on the Megatron worker. Each layer has either gated attention or a gated delta net."""

from typing import Any

from megatron.core.ssm.gated_delta_net import GatedDeltaNet, GatedDeltaNetSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec
from torch import Tensor
from torch.nn.functional import softplus

from nemo_rl.compat.megatron_layers import UncompiledGateAttention, without_fla_requirement
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.megatron import layers
from nemo_rl.policy.megatron.families.base import DECODER_RULES, Family, LayerKernels, interleaved_rope_axes
from nemo_rl.policy.megatron.mapping import Rule, WeightMapping

DELTA_NET_RULES = {
    "self_attention.in_proj": Rule(
        ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z", "linear_attn.in_proj_b", "linear_attn.in_proj_a"), axis=0
    ),
    "self_attention.conv1d": Rule(("linear_attn.conv1d",), axis=0),
    "self_attention.out_norm": Rule(("linear_attn.norm",)),
    "self_attention.out_proj": Rule(("linear_attn.out_proj",), axis=1),
}


class Qwen35(Family):
    """A hybrid decoder, whose `layer_types` say which layers have a gated delta net in place of attention."""

    has_qk_norm = True
    norm_offset = 1.0
    recurrent_kernels = ("causal_conv", "delta_rule")

    def weight_mapping(self) -> WeightMapping:
        key_channels = self.hf_config.linear_num_key_heads * self.hf_config.linear_key_head_dim
        value_channels = self.hf_config.linear_num_value_heads * self.hf_config.linear_value_head_dim
        query_key_value = (key_channels, key_channels, value_channels)
        return WeightMapping(
            modules=DECODER_RULES | DELTA_NET_RULES,
            parameters={
                "self_attention.A_log": Rule(("linear_attn.A_log",), axis=0),
                "self_attention.dt_bias": Rule(("linear_attn.dt_bias",), axis=0),
            },
            sections={"linear_attn.in_proj_qkv": query_key_value, "linear_attn.conv1d": query_key_value},
        )

    def settings(self) -> dict[str, Any]:
        return super().settings() | {
            "linear_conv_kernel_dim": self.hf_config.linear_conv_kernel_dim,
            "linear_key_head_dim": self.hf_config.linear_key_head_dim,
            "linear_value_head_dim": self.hf_config.linear_value_head_dim,
            "linear_num_key_heads": self.hf_config.linear_num_key_heads,
            "linear_num_value_heads": self.hf_config.linear_num_value_heads,
            "attention_output_gate": True,
            "gdn_kernel_backend": "torch",
        }

    def layer_spec(self, layer: int, kernels: LayerKernels) -> Any:
        spec = super().layer_spec(layer, kernels)
        if self.hf_config.layer_types[layer] == "linear_attention":
            out_norm = ModuleSpec(layers.Norm, {"kernels": kernels.compiled, "offset": 0.0})
            submodules = GatedDeltaNetSubmodules(ColumnParallelLinear, out_norm, RowParallelLinear)
            spec.submodules.self_attention = ModuleSpec(DeltaNet, {"kernels": kernels.compiled}, submodules)
        else:
            spec.submodules.self_attention.module = GatedAttention
        return spec

    def rotary_width(self) -> int:
        return int(super().rotary_width() * self.hf_config.rope_parameters.get("partial_rotary_factor", 1))

    def rope_axes(self) -> Tensor:
        counts = self.hf_config.rope_parameters.get("mrope_section", (11, 11, 10))
        return interleaved_rope_axes(counts, self.rotary_width() // 2)


class DeltaNet(GatedDeltaNet):
    """Megatron's parameters and projections, around our convolution and recurrence, which can share prefixes."""

    def __init__(self, *, kernels: Kernels, **settings: Any) -> None:
        with without_fla_requirement():
            super().__init__(**settings)
        self.kernels = kernels

    def forward_pre_attn_and_core_attn(self, *args: Any, **kwargs: Any) -> Tensor:
        """From hidden states [rows, 1, hidden] to the input of the output projection, [rows, 1, value heads * dim]."""
        recurrences = kwargs["packed_seq_params"].recurrences
        projected, _ = self.in_proj(args[0])
        query_key_value, gate, beta, step = projected.squeeze(1).split(self.feat_dim_split, 1)
        convolved = recurrences.conv(query_key_value, self.conv1d.weight.squeeze(1), None, True)  # with SiLU
        query, key, value = convolved.split([self.qk_dim_local_tp, self.qk_dim_local_tp, self.v_dim_local_tp], 1)
        query = query.unflatten(1, (-1, self.key_head_dim))
        key = key.unflatten(1, (-1, self.key_head_dim))
        value = value.unflatten(1, (-1, self.value_head_dim))
        log_decay = -self.A_log.float().exp() * softplus(step.float() + self.dt_bias)
        output = recurrences.delta_rule(query, key, value, log_decay, beta.sigmoid())
        return self.kernels.swiglu(gate, self.out_norm(output).flatten(1))[:, None]


class GatedAttention(UncompiledGateAttention):
    """Attention whose joined projection keeps transformers' order, in which each query head is next to its gate.

    Megatron would expect all queries of a key head before their gates.
    """

    def get_query_key_value_tensors(
        self: Any, hidden_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return query, key, value and gate, each [rows, 1, heads, dim]."""
        projected = self.linear_qkv(hidden_states)[0]
        # [rows, 1, key heads, (query, gate, query, gate, ..., key, value), dim]
        heads = projected.unflatten(2, (self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head))
        queries_and_gates, key, value = heads.split([heads.shape[3] - 2, 1, 1], 3)
        query, gate = (half.flatten(2, 3) for half in queries_and_gates.unflatten(3, (-1, 2)).unbind(4))
        return self.q_layernorm(query), self.k_layernorm(key.squeeze(3)), value.squeeze(3), gate
