"""Nemotron-H on the Megatron worker. Nemotron Nano 2 and Nemotron 3 have this architecture."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu, softplus

from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.families.base import Family
from nemo_rl.policy.megatron.layers.attention import Attention
from nemo_rl.policy.megatron.layers.convolution import CausalConv
from nemo_rl.policy.megatron.layers.decoder import Block, PackedInputs
from nemo_rl.policy.megatron.layers.experts import Experts, MixtureOfExperts
from nemo_rl.policy.megatron.layers.mlp import MLP
from nemo_rl.policy.megatron.layers.routing import GroupedSigmoidRouter


class NemotronH(Family):
    """Each layer is a single block: Mamba2, attention without RoPE, an MLP or experts. No MLP or expert is gated."""

    model_types = ("nemotron_h",)
    final_norm = "norm_f"
    has_rope = False
    recurrent_kernels = ("causal_conv", "linear_attention")

    def blocks(self, build: LayerBuilder, layer: int) -> list[Block]:
        return [Block(build.norm("norm"), self._mixer(build.under("mixer"), self.hf_config.layer_types[layer]))]

    def norm_eps(self) -> float:
        return self.hf_config.layer_norm_epsilon

    def head_counts(self) -> dict[str, int]:
        config = self.hf_config
        counts = super().head_counts() if "full_attention" in config.layer_types else {}
        if "linear_attention" in config.layer_types:
            counts |= {"Mamba heads": config.mamba_num_heads, "groups of Mamba heads": config.n_groups}
        return counts

    def _mixer(self, build: LayerBuilder, layer_type: str) -> nn.Module:
        config = self.hf_config
        if layer_type == "linear_attention":
            return Mamba2(build, config)
        if layer_type == "full_attention":
            return Attention(build, self.head_dim())
        if layer_type == "mlp":
            return MLP(build, config.mlp_hidden_act)
        experts: nn.Module = Experts.of(build.under("experts"), config.mlp_hidden_act)
        if config.moe_latent_size is not None:
            experts = LatentExperts(build, experts)
        shared = MLP(build.under("shared_experts"), config.mlp_hidden_act)
        return MixtureOfExperts(GroupedSigmoidRouter(build.under("gate"), config), experts, shared)


class LatentExperts(nn.Module):
    """Experts that work on a smaller projection of the hidden states, as in Nemotron 3 Super."""

    def __init__(self, build: LayerBuilder, experts: nn.Module) -> None:
        super().__init__()
        self.to_latent = build.replicated_linear("fc1_latent_proj")
        self.experts = experts
        self.from_latent = build.replicated_linear("fc2_latent_proj")

    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        return self.from_latent(self.experts(self.to_latent(hidden), chosen, weights))


class Mamba2(nn.Module):
    """A Mamba2 mixer on the packed convolution and scan. Tensor parallelism splits its groups of heads.

    `step` is the paper's dt, `key` its B and `query` its C. The heads of a group share their key and query.
    """

    def __init__(self, build: LayerBuilder, hf_config: Any) -> None:
        super().__init__()
        self._head_dim = hf_config.mamba_head_dim
        self._state_dim = hf_config.ssm_state_size
        self._step_limits = tuple(hf_config.time_step_limit)
        self._eps = hf_config.layer_norm_epsilon

        heads = hf_config.mamba_num_heads
        channels = heads * self._head_dim
        convolved = (channels, hf_config.n_groups * self._state_dim, hf_config.n_groups * self._state_dim)
        self.in_proj = build.column_linear("in_proj", sections={"in_proj": (channels, *convolved, heads)})
        self.conv = CausalConv(build.under("conv1d"), hf_config.mamba_hidden_act, sections=convolved)
        self.step_bias = build.parameter("dt_bias", split_axis=0)
        self.log_rates = build.parameter("A_log", split_axis=0)
        self.skip_weight = build.parameter("D", split_axis=0)
        self.norm_weight = build.parameter("norm.weight", split_axis=0)
        self.out_proj = build.row_linear("out_proj")

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        gate_size, *convolved_sizes, heads = self.in_proj.sizes
        gate, unconvolved, step = self.in_proj(hidden).split([gate_size, sum(convolved_sizes), heads], 1)
        inputs, key, query = self.conv(unconvolved, pack).split(convolved_sizes, 1)
        inputs = inputs.unflatten(1, (heads, self._head_dim))
        key = key.unflatten(1, (-1, self._state_dim))  # [rows, groups, state dim], as is query
        query = query.unflatten(1, (-1, self._state_dim))

        step = softplus(step.float() + self.step_bias).clamp(*self._step_limits)
        log_decay = -step * self.log_rates.float().exp()
        scanned = pack.recurrences.mamba2(query, key, inputs * step[..., None].to(inputs.dtype), log_decay)
        scanned = torch.addcmul(scanned, inputs, self.skip_weight[:, None]).flatten(1)

        by_group = (scanned.float() * silu(gate.float())).unflatten(1, (key.shape[1], -1))
        normalised = rms_norm(by_group, by_group.shape[2:], eps=self._eps).flatten(1)
        return self.out_proj(self.norm_weight * normalised.to(hidden.dtype))
