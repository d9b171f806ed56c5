"""Mixtral on the Megatron worker."""

from torch import nn

from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.families.base import Family
from nemo_rl.policy.megatron.layers.experts import Experts, MixtureOfExperts
from nemo_rl.policy.megatron.layers.routing import SoftmaxRouter


class Mixtral(Family):
    """A Mistral with a router and experts in place of each MLP."""

    model_types = ("mixtral",)

    def mlp(self, build: LayerBuilder) -> nn.Module:
        router = SoftmaxRouter(build.under("gate"), self.hf_config.num_experts_per_tok, normalise=True)
        return MixtureOfExperts(router, Experts.of(build.under("experts"), self.hf_config.hidden_act))
