"""Qwen3.5's two ways of mixing tokens, on Megatron's modules for them."""

from typing import Any
from unittest.mock import patch

import torch
from megatron.core.ssm.gated_delta_net import GatedDeltaNet, common
from megatron.core.transformer.attention import SelfAttention
from torch import Tensor
from torch.nn.functional import softplus

from nemo_rl.nn.kernels.table import Kernels


class DeltaNet(GatedDeltaNet):
    """Megatron's parameters and projections, around our convolution and recurrence, which share prefixes."""

    def __init__(self, *, kernels: Kernels, **settings: Any) -> None:
        # Megatron 0.21 insists on flash-linear-attention, for kernels that are not called here.
        with patch.object(common, "HAVE_FLA", True):
            super().__init__(**settings)
        self.kernels = kernels

    def forward_pre_attn_and_core_attn(self, *args: Any, **inputs: Any) -> Tensor:
        """From [rows, 1, hidden] to the input of the output projection, [rows, 1, value heads * dim]."""
        ours, keys, values = inputs["packed_seq_params"].recurrences, self.qk_dim_local_tp, self.v_dim_local_tp
        mixed, gate, beta, step = self.in_proj(args[0])[0].squeeze(1).split(self.feat_dim_split, 1)
        query, key, value = ours.conv(mixed, self.conv1d.weight.squeeze(1), None, True).split([keys, keys, values], 1)
        query, key = (own.unflatten(1, (-1, self.key_head_dim)) for own in (query, key))
        decay = -self.A_log.float().exp() * softplus(step.float() + self.dt_bias)
        output = ours.delta_rule(query, key, value.unflatten(1, (-1, self.value_head_dim)), decay, beta.sigmoid())
        return self.kernels.swiglu(gate, self.out_norm(output).flatten(1))[:, None]


class GatedAttention(SelfAttention):
    """transformers stores each query head next to its gate, and Megatron a key head's queries before their gates."""

    def get_query_key_value_tensors(
        self: Any, hidden_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Query, key, value and gate, each [rows, 1, heads, dim]."""
        shape = self.num_query_groups_per_partition, -1, self.hidden_size_per_attention_head
        heads = self.linear_qkv(hidden_states)[0].unflatten(2, shape)
        pairs, key, value = heads.split([heads.shape[3] - 2, 1, 1], 3)
        query, gate = (own.flatten(2, 3) for own in pairs.unflatten(3, (-1, 2)).unbind(4))
        return self.q_layernorm(query), self.k_layernorm(key.squeeze(3)), value.squeeze(3), gate

    def _apply_output_gate(self, output: Tensor, gate: Tensor) -> Tensor:
        """Megatron's calls the compiler, whatever `policy.compile` says."""
        return output * torch.sigmoid(gate.flatten(2))
