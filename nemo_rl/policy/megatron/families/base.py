"""`Family`, the base class of a model family: its settings, and the blocks of its layers with their weight mapping.

The base describes a Llama-style decoder, with RMSNorm, RoPE, grouped-query attention and a gated MLP. A family
overrides what differs. `MegatronModel` builds the model from it.
"""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl.nn import pretrained
from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.layers.attention import Attention
from nemo_rl.policy.megatron.layers.decoder import Block
from nemo_rl.policy.megatron.layers.mlp import MLP


class Family:
    """How to build one model of a family in Megatron. `hf_config` is its language model's transformers config."""

    model_types: ClassVar[tuple[str, ...]] = ()  # the values of `model_type` that this class is for
    final_norm: ClassVar[str] = "norm"  # the name of the norm after the last layer
    norm_offset: ClassVar[float] = 0.0  # an RMSNorm scales by this plus its weight
    has_rope: ClassVar[bool] = True
    recurrent_kernels: ClassVar[tuple[str, ...]] = ()  # the fields of `Kernels` that its recurrent layers need

    def __init__(self, hf_config: Any) -> None:
        self.hf_config = hf_config

    # The layers. Each `build` is for the transformers module that the result stands for.

    def blocks(self, build: LayerBuilder, layer: int) -> list[Block]:
        """The blocks of the decoder layer with this index. They must take all of that layer's tensors."""
        return [
            Block(build.norm("input_layernorm"), self.attention(build.under("self_attn"), layer)),
            Block(build.norm("post_attention_layernorm"), self.mlp(build.under("mlp"))),
        ]

    def attention(self, build: LayerBuilder, layer: int) -> nn.Module:
        """The mixer of a layer's first block."""
        return Attention(build, self.head_dim(), self.sliding_window(layer))

    def mlp(self, build: LayerBuilder) -> nn.Module:
        """The mixer of a layer's second block."""
        return MLP(build, self.hf_config.hidden_act)

    # The settings

    def norm_eps(self) -> float:
        return self.hf_config.rms_norm_eps

    def head_dim(self) -> int:
        """The size of a query head."""
        return pretrained.head_dim(self.hf_config)

    def sliding_window(self, layer: int) -> int | None:
        """The attention window of a layer, if it has one. Without `layer_types`, a window holds for all layers."""
        layer_types = getattr(self.hf_config, "layer_types", None)
        if layer_types and layer_types[layer] != "sliding_attention":
            return None
        return getattr(self.hf_config, "sliding_window", None)

    def rotary_width(self) -> int:
        """How many of a head's channels the default RoPE rotates."""
        return self.head_dim()

    def rope(self) -> tuple[Tensor, float]:
        """RoPE's frequencies, and the factor on its cosines and sines."""
        parameters = self.hf_config.rope_parameters
        if parameters["rope_type"] != "default":
            return ROPE_INIT_FUNCTIONS[parameters["rope_type"]](self.hf_config)
        width = self.rotary_width()
        return 1 / parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width), 1.0

    def rope_axes(self) -> Tensor | None:
        """For each of RoPE's frequencies, the axis of a 3-D position that it reads. None if positions are plain."""
        return None

    def head_counts(self) -> dict[str, int]:
        """The numbers of heads that the tensor-parallel size must divide. The keys name them in a message."""
        return {"attention heads": self.hf_config.num_attention_heads, "key heads": self.hf_config.num_key_value_heads}

    def keep_layers(self, layers: Sequence[int]) -> None:
        """Change `hf_config` to describe a model of only these layers, in order. The self-check builds such a model."""
        if layer_types := getattr(self.hf_config, "layer_types", None):
            self.hf_config.layer_types = [layer_types[layer] for layer in layers]
        self.hf_config.num_hidden_layers = len(layers)


def interleaved_rope_axes(counts: Sequence[int], frequencies: int) -> Tensor:
    """`Family.rope_axes` where time, row and column take turns. Time gets what is left after the others' `counts`."""
    axes = torch.zeros(frequencies, dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * counts[axis] : 3] = axis
    return axes
