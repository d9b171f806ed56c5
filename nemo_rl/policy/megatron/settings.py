"""From a transformers config to Megatron's, and to the modules that each layer is built of."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl.nn import pretrained
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.megatron import layers
from nemo_rl.policy.megatron.experts import Experts, Mixture
from nemo_rl.policy.megatron.routing import Router
from nemo_rl.policy.megatron.source import WeightReader


def transformer_config(source: WeightReader, config: PolicyConfig, dtype: torch.dtype, amplitude: float) -> Any:
    hf, parallel, head_dim = source.config, config.parallelism, pretrained.head_dim(source.config)
    optional: dict[str, Any] = {}
    if experts := pretrained.num_experts(hf):
        optional |= {
            "num_moe_experts": experts,
            "moe_router_topk": hf.num_experts_per_tok,
            "moe_ffn_hidden_size": hf.moe_intermediate_size,
            "moe_router_pre_softmax": not hf.norm_topk_prob,
            "moe_router_dtype": "fp32",
            "moe_router_load_balancing_type": "none",
        }
    if config.megatron_cfg.activation_checkpointing:
        optional |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=head_dim,
        softmax_scale=amplitude**2 / head_dim**0.5,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        qk_layernorm="model.layers.0.self_attn.q_norm.weight" in source.shapes,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_te_activation_func=True,  # which only means that the MLP's function does the gating too
        add_bias_linear=False,
        add_qkv_bias="model.layers.0.self_attn.q_proj.bias" in source.shapes,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        tensor_model_parallel_size=parallel.tensor,
        pipeline_model_parallel_size=parallel.pipeline,
        expert_model_parallel_size=parallel.expert,
        sequence_parallel=parallel.sequence,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # Megatron wants it with varying lengths, even of a dense model
        calculate_per_token_loss=True,  # so that it rescales nothing: the weights hold the normalisation
        **optional,
    )


def layer_specs(hf: Any, settings: Any, kernels: Kernels, in_layers: Kernels) -> Any:
    window, count = getattr(hf, "sliding_window", None), hf.num_hidden_layers
    kinds = getattr(hf, "layer_types", None) or ["sliding_attention"] * count
    uses_window = hf.model_type != "llama"  # some Llama configs carry the key, which that model never reads
    windows = [window if uses_window and kind == "sliding_attention" else None for kind in kinds]
    spec: Any = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = norm = partial(layers.Norm, in_layers)
    attention.core_attention = partial(layers.Attention, in_layers, windows)
    if settings.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = norm
    if settings.num_moe_experts:
        layer.mlp = partial(Mixture, submodules=MoESubmodules(partial(Experts, kernels), router=Router))
    own_count = count // settings.pipeline_model_parallel_size
    return TransformerBlockSubmodules(layer_specs=[spec] * own_count, layer_norm=layer.input_layernorm)


def rope(hf: Any, device: torch.device) -> tuple[Tensor, float]:
    """Return RoPE's frequencies, and its factor on both queries and keys."""
    if (kind := hf.rope_parameters["rope_type"]) != "default":
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](hf)
        return frequencies.to(device), amplitude
    exponents = torch.arange(0, pretrained.head_dim(hf), 2).float() / pretrained.head_dim(hf)
    return (1 / hf.rope_parameters["rope_theta"] ** exponents).to(device), 1.0
