"""GPT-OSS on the Megatron worker."""

import torch
from torch import Tensor, nn

from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.families.base import Family
from nemo_rl.policy.megatron.layers.experts import Experts, MixtureOfExperts, StackedLinear
from nemo_rl.policy.megatron.layers.routing import SoftmaxRouter


class GptOss(Family):
    """Its attention has sinks, and a sliding window in some layers. Its router and experts have biases."""

    model_types = ("gpt_oss",)

    def mlp(self, build: LayerBuilder) -> nn.Module:
        router = SoftmaxRouter(build.under("router"), self.hf_config.num_experts_per_tok, normalise=True)
        build = build.under("experts")
        # The outputs of gate and up alternate, so each rank's run of outputs has whole units.
        gate_up_proj = StackedLinear(build, "gate_up_proj", split="outputs", transposed=True)
        down_proj = StackedLinear(build, "down_proj", split="inputs", transposed=True)
        return MixtureOfExperts(router, Experts(build, gate_up_proj, self._clamped_swiglu, down_proj))

    def _clamped_swiglu(self, gate_and_up: Tensor) -> Tensor:
        limit = self.hf_config.swiglu_limit
        gate, up = gate_and_up.unflatten(1, (-1, 2)).unbind(2)
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(self.hf_config.swiglu_alpha * gate) * (up.clamp(-limit, limit) + 1)
