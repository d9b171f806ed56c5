"""A dense MLP, and the activations that it shares with the experts. Tensor parallelism splits its units."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn
from transformers.activations import ACT2FN

from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.layers.decoder import PackedInputs

type Activation = Callable[[Tensor], Tensor]


class MLP(nn.Module):
    """It is gated if transformers' module has a `gate_proj`. `activation` is a name in transformers' `ACT2FN`."""

    def __init__(self, build: LayerBuilder, activation: str) -> None:
        super().__init__()
        if build.has("gate_proj.weight"):
            self.up_proj = build.column_linear("gate_proj", "up_proj")
            self.activation = gated(activation, build.kernels)
        else:
            self.up_proj = build.column_linear("up_proj")
            self.activation = ACT2FN[activation]
        self.down_proj = build.row_linear("down_proj")

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        return self.down_proj(self.activation(self.up_proj(hidden)))


def gated(activation: str, kernels: Kernels) -> Activation:
    """The gated form of an activation, whose input has the gate's half and then the up projection's half."""
    return kernels.joined_swiglu if activation == "silu" else partial(_gated, ACT2FN[activation])


def _gated(activation: Activation, gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation(gate) * up
