"""Qwen3's mixtures of experts on the Megatron worker."""

from functools import partial
from typing import Any

from megatron.core.transformer.moe.moe_layer import MoESubmodules

from nemo_rl.nn import pretrained
from nemo_rl.policy.megatron.experts import Experts, MixtureLayer, ReplayingRouter
from nemo_rl.policy.megatron.families.base import DECODER_RULES, LayerKernels
from nemo_rl.policy.megatron.families.qwen3 import Qwen3
from nemo_rl.policy.megatron.mapping import Rule, WeightMapping


class Qwen3Moe(Qwen3):
    """A Qwen3 with a router and experts in place of each MLP, unless the config has no experts."""

    def weight_mapping(self) -> WeightMapping:
        units = self.hf_config.moe_intermediate_size
        return WeightMapping(
            modules=DECODER_RULES | {"mlp.router": Rule(("mlp.gate",))},
            parameters={
                "mlp.experts.gate_up_proj": Rule(("mlp.experts.gate_up_proj",), axis=1, by_expert=True),
                "mlp.experts.down_proj": Rule(("mlp.experts.down_proj",), axis=2, by_expert=True),
            },
            sections={"mlp.experts.gate_up_proj": (units, units)},
        )

    def settings(self) -> dict[str, Any]:
        num_experts = pretrained.num_experts(self.hf_config)
        if not num_experts:
            return super().settings()
        return super().settings() | {
            "num_moe_experts": num_experts,
            "moe_router_topk": self.hf_config.num_experts_per_tok,
            "moe_ffn_hidden_size": self.hf_config.moe_intermediate_size,
            "moe_router_pre_softmax": not self.normalises_top_k(),
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",  # `experts.AuxLoss` takes its place
        }

    def normalises_top_k(self) -> bool:
        """Whether the weights of a token's chosen experts sum to 1."""
        return self.hf_config.norm_topk_prob

    def layer_spec(self, layer: int, kernels: LayerKernels) -> Any:
        spec = super().layer_spec(layer, kernels)
        if pretrained.num_experts(self.hf_config):
            experts: Any = partial(Experts, kernels.uncompiled)
            spec.submodules.mlp = partial(MixtureLayer, submodules=MoESubmodules(experts, router=ReplayingRouter))
        return spec
