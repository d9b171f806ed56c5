"""The causal convolution that comes before the recurrence in a hybrid model's layer."""

from torch import Tensor, nn
from transformers.activations import ACT2FN

from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.layers.decoder import PackedInputs


class CausalConv(nn.Module):
    """A depthwise convolution and an activation. Tensor parallelism splits each of the `sections` of its channels."""

    def __init__(self, build: LayerBuilder, activation: str, sections: tuple[int, ...]) -> None:
        super().__init__()
        self.weight = build.parameter("weight", split_axis=0, sections=sections)
        self.bias = build.parameter("bias", split_axis=0, sections=sections) if build.has("bias") else None
        self._activation = None if activation == "silu" else ACT2FN[activation]  # the kernel applies SiLU itself

    def forward(self, inputs: Tensor, pack: PackedInputs) -> Tensor:
        """`inputs` and the result are [rows, channels]."""
        with_silu = self._activation is None
        outputs = pack.recurrences.conv(inputs, self.weight.squeeze(1), self.bias, with_silu)
        return outputs if self._activation is None else self._activation(outputs)
