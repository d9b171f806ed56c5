"""Qwen3's mixtures of experts on the Megatron worker."""

from collections.abc import Sequence

from torch import nn

from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.families.base import Family
from nemo_rl.policy.megatron.layers.experts import Experts, MixtureOfExperts
from nemo_rl.policy.megatron.layers.routing import SoftmaxRouter


class Qwen3Moe(Family):
    """A Qwen3 with a router and experts in place of the MLP, in all layers or in some."""

    model_types = ("qwen3_moe",)

    def mlp(self, build: LayerBuilder) -> nn.Module:
        if not build.has("gate.weight"):
            return super().mlp(build)
        router = SoftmaxRouter(build.under("gate"), self.hf_config.num_experts_per_tok, self.normalises_top_k())
        return MixtureOfExperts(router, Experts.of(build.under("experts"), self.hf_config.hidden_act))

    def normalises_top_k(self) -> bool:
        """Whether the weights of a token's chosen experts sum to 1."""
        return self.hf_config.norm_topk_prob

    def keep_layers(self, layers: Sequence[int]) -> None:
        super().keep_layers(layers)
        config = self.hf_config
        are_dense = [layer in config.mlp_only_layers or (layer + 1) % config.decoder_sparse_step for layer in layers]
        config.mlp_only_layers = [index for index, is_dense in enumerate(are_dense) if is_dense]
        config.decoder_sparse_step = 1
