"""Qwen3.5's mixtures of experts on the Megatron worker."""

import torch
from torch import Tensor, nn

from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.families.qwen3_5 import Qwen35
from nemo_rl.policy.megatron.layers.decoder import PackedInputs
from nemo_rl.policy.megatron.layers.experts import Experts, MixtureOfExperts
from nemo_rl.policy.megatron.layers.mlp import MLP
from nemo_rl.policy.megatron.layers.routing import SoftmaxRouter


class Qwen35Moe(Qwen35):
    """A Qwen3.5 with routed experts and a shared expert in place of each MLP."""

    model_types = ("qwen3_5_moe_text",)

    def mlp(self, build: LayerBuilder) -> nn.Module:
        activation = self.hf_config.hidden_act
        return MixtureOfExperts(
            router=SoftmaxRouter(build.under("gate"), self.hf_config.num_experts_per_tok, normalise=True),
            experts=Experts.of(build.under("experts"), activation),
            shared=GatedSharedExpert(build, activation),
        )


class GatedSharedExpert(nn.Module):
    """An MLP whose output is scaled by one gate for each token."""

    def __init__(self, build: LayerBuilder, activation: str) -> None:
        super().__init__()
        self.expert = MLP(build.under("shared_expert"), activation)
        self.gate = build.replicated_linear("shared_expert_gate")

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        return torch.sigmoid(self.gate(hidden)) * self.expert(hidden, pack)
