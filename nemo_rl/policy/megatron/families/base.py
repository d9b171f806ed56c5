"""`Family`, the base class of a model family: its weight mapping, its Megatron settings, and its layer spec.

The base describes a Llama-style decoder, with RMSNorm, RoPE, grouped-query attention and a SwiGLU MLP. A family
overrides what differs. `MegatronModel` builds the model from it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl.nn import pretrained
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.megatron import layers
from nemo_rl.policy.megatron.mapping import Rule, WeightMapping

# Megatron's modules in a decoder layer, and the transformers modules that each is made of.
DECODER_RULES = {
    "input_layernorm": Rule(("input_layernorm",)),
    "self_attention.linear_qkv": Rule(
        ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), axis=0, by_head=True
    ),
    "self_attention.q_layernorm": Rule(("self_attn.q_norm",)),
    "self_attention.k_layernorm": Rule(("self_attn.k_norm",)),
    "self_attention.linear_proj": Rule(("self_attn.o_proj",), axis=1),
    "pre_mlp_layernorm": Rule(("post_attention_layernorm",)),
    "mlp.linear_fc1": Rule(("mlp.gate_proj", "mlp.up_proj"), axis=0),
    "mlp.linear_fc2": Rule(("mlp.down_proj",), axis=1),
}


@dataclass(frozen=True)
class LayerKernels:
    """The kernels of a layer. With `policy.compile`, `compiled` is plain torch, which the compiler fuses itself."""

    compiled: Kernels  # for the parts that `policy.compile` compiles
    uncompiled: Kernels  # for the parts that are never compiled, such as experts


class Family:
    """How to build one model of a family in Megatron. `hf_config` is its language model's transformers config."""

    has_qkv_bias: ClassVar[bool] = False
    has_qk_norm: ClassVar[bool] = False  # whether each query and key head goes through an RMSNorm
    norm_offset: ClassVar[float] = 0.0  # an RMSNorm scales by this plus its weight
    recurrent_kernels: ClassVar[tuple[str, ...]] = ()  # the fields of `Kernels` that its recurrent layers need

    def __init__(self, hf_config: Any) -> None:
        self.hf_config = hf_config

    def weight_mapping(self) -> WeightMapping:
        """Where the parameters of a decoder layer lie in transformers' tensors."""
        return WeightMapping(DECODER_RULES)

    def settings(self) -> dict[str, Any]:
        """The arguments of Megatron's `TransformerConfig` that describe the architecture."""
        hf_config = self.hf_config
        head_dim = pretrained.head_dim(hf_config)
        return {
            "num_layers": hf_config.num_hidden_layers,
            "hidden_size": hf_config.hidden_size,
            "ffn_hidden_size": hf_config.intermediate_size,
            "num_attention_heads": hf_config.num_attention_heads,
            "num_query_groups": hf_config.num_key_value_heads,
            "kv_channels": head_dim,
            "softmax_scale": head_dim**-0.5,
            "normalization": "RMSNorm",
            "layernorm_epsilon": hf_config.rms_norm_eps,
            "qk_layernorm": self.has_qk_norm,
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "use_te_activation_func": True,  # which only means that the MLP's activation function does the gating too
            "add_bias_linear": False,
            "add_qkv_bias": self.has_qkv_bias,
        }

    def layer_spec(self, layer: int, kernels: LayerKernels) -> Any:
        """Megatron's `ModuleSpec` of the decoder layer with this index, with our norms and packed attention."""
        spec: Any = get_gpt_layer_local_spec(normalization="RMSNorm")
        norm = self.norm(kernels)
        spec.submodules.input_layernorm = norm
        spec.submodules.pre_mlp_layernorm = norm
        attention = spec.submodules.self_attention.submodules
        attention.core_attention = partial(layers.Attention, kernels.compiled, self.sliding_window(layer))
        if self.has_qk_norm:
            attention.q_layernorm = norm
            attention.k_layernorm = norm
        return spec

    def norm(self, kernels: LayerKernels) -> Any:
        """What Megatron calls to make one of the model's RMSNorms."""
        return partial(layers.Norm, kernels.compiled, self.norm_offset)

    def sliding_window(self, layer: int) -> int | None:
        """The attention window of a layer, if it has one. Without `layer_types`, a window holds for all layers."""
        layer_types = getattr(self.hf_config, "layer_types", None)
        if layer_types and layer_types[layer] != "sliding_attention":
            return None
        return getattr(self.hf_config, "sliding_window", None)

    def rotary_width(self) -> int:
        """How many of a head's channels the default RoPE rotates."""
        return pretrained.head_dim(self.hf_config)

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


def interleaved_rope_axes(counts: Sequence[int], frequencies: int) -> Tensor:
    """`Family.rope_axes` where time, row and column take turns. Time gets what is left after the others' `counts`."""
    axes = torch.zeros(frequencies, dtype=torch.long)
    for axis in (1, 2):
        axes[axis : 3 * counts[axis] : 3] = axis
    return axes
