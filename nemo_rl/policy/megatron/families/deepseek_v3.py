"""DeepSeek-V3 on the Megatron worker. DeepSeek-R1 and Moonlight have the same architecture."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.nn.attention import attend
from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.families.base import Family
from nemo_rl.policy.megatron.layers.attention import rotate
from nemo_rl.policy.megatron.layers.decoder import PackedInputs
from nemo_rl.policy.megatron.layers.experts import Experts, MixtureOfExperts
from nemo_rl.policy.megatron.layers.mlp import MLP
from nemo_rl.policy.megatron.layers.routing import GroupedSigmoidRouter

LATENT_NORM_EPS = 1e-6  # transformers ignores `rms_norm_eps` in the norms of the latents


class DeepSeekExperts(Family):
    """A decoder whose first layers are dense, and whose others have routed and shared experts."""

    def mlp(self, build: LayerBuilder) -> nn.Module:
        if not build.has("gate.weight"):
            return super().mlp(build)
        activation = self.hf_config.hidden_act
        return MixtureOfExperts(
            router=GroupedSigmoidRouter(build.under("gate"), self.hf_config),
            experts=Experts.of(build.under("experts"), activation),
            shared=MLP(build.under("shared_experts"), activation),
        )

    def keep_layers(self, layers: Sequence[int]) -> None:
        super().keep_layers(layers)
        self.hf_config.first_k_dense_replace = sum(layer < self.hf_config.first_k_dense_replace for layer in layers)


class DeepSeekV3(DeepSeekExperts):
    model_types = ("deepseek_v3",)

    def attention(self, build: LayerBuilder, layer: int) -> nn.Module:
        return LatentAttention(build, self.hf_config, self._softmax_scale())

    def head_dim(self) -> int:
        return self.hf_config.qk_nope_head_dim + self.hf_config.qk_rope_head_dim

    def rotary_width(self) -> int:
        return self.hf_config.qk_rope_head_dim

    def head_counts(self) -> dict[str, int]:
        return {"attention heads": self.hf_config.num_attention_heads}

    def _softmax_scale(self) -> float:
        """The factor on the scores. With `mscale_all_dim`, YaRN's temperature applies to all of a head's channels."""
        rope = self.hf_config.rope_parameters
        temperature = 1.0
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            temperature += 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])
        return temperature**2 / math.sqrt(self.head_dim())


class LatentAttention(nn.Module):
    """Multi-head latent attention (MLA), in which the heads are projections of one small *latent* for each token.

    A query or key head has *content* channels, and then rotary channels. The rotary channels of the key bypass the
    latent, and all heads share them. Tensor parallelism splits the heads, and not the latents.
    """

    def __init__(self, build: LayerBuilder, hf_config: Any, scale: float) -> None:
        super().__init__()
        self.kernels = build.kernels
        self.scale = scale
        self._content_dim = hf_config.qk_nope_head_dim
        self._rotary_dim = hf_config.qk_rope_head_dim
        self._value_dim = hf_config.v_head_dim
        self._latent_dim = hf_config.kv_lora_rank
        self._rotates_neighbours = hf_config.rope_interleave
        self._share_rows = build.share_rows()
        self.q_proj: nn.Module
        if build.has("q_proj.weight"):  # as in Moonlight, whose queries have no latent
            self.q_proj = build.column_linear("q_proj")
        else:
            self.q_proj = nn.Sequential(
                build.replicated_linear("q_a_proj"),
                build.norm("q_a_layernorm", eps=LATENT_NORM_EPS),
                build.column_linear("q_b_proj"),
            )
        self.kv_a_proj = build.replicated_linear("kv_a_proj_with_mqa")
        self.kv_a_norm = build.norm("kv_a_layernorm", eps=LATENT_NORM_EPS)
        self.kv_b_proj = build.column_linear("kv_b_proj")
        self.o_proj = build.row_linear("o_proj")

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        query = self.q_proj(hidden).unflatten(1, (-1, self._content_dim + self._rotary_dim))
        query_content, query_rotary = query.split([self._content_dim, self._rotary_dim], 2)
        latent, key_rotary = self.kv_a_proj(hidden).split([self._latent_dim, self._rotary_dim], 1)
        key_and_value = self.kv_b_proj(self.kv_a_norm(latent)).unflatten(1, (-1, self._content_dim + self._value_dim))
        key_content, value = key_and_value.split([self._content_dim, self._value_dim], 2)

        key_rotary = self._share_rows(key_rotary).unsqueeze(1)  # [rows, 1, dim]
        query_rotary, key_rotary = rotate(
            self._in_halves(query_rotary), self._in_halves(key_rotary), pack, self.kernels
        )
        query = torch.cat([query_content, query_rotary], 2)
        key = torch.cat([key_content, key_rotary.expand_as(query_rotary)], 2)
        output = attend(
            query, key, value, pack.segments, self.scale, context=pack.context, fused=self.kernels.are_fused
        )
        return self.o_proj(output.flatten(1))

    def _in_halves(self, rotary: Tensor) -> Tensor:
        """Put the two channels that rotate together into the two halves, where the kernels expect them."""
        return rotary.unflatten(2, (-1, 2)).mT.flatten(2) if self._rotates_neighbours else rotary.contiguous()
