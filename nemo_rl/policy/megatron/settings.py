"""From a transformers config to Megatron's, and to the modules that each layer is built of."""

from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.ssm.gated_delta_net import GatedDeltaNetSubmodules
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from nemo_rl.nn import pretrained
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.megatron import layers
from nemo_rl.policy.megatron.experts import Experts, Mixture
from nemo_rl.policy.megatron.hybrid import DeltaNet, GatedAttention
from nemo_rl.policy.megatron.routing import ReplayingRouter
from nemo_rl.policy.megatron.source import Weights

_DELTA_NET_SIZES = ("conv_kernel_dim", "key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")


def is_hybrid(hf: Any) -> bool:
    return hf.model_type == "qwen3_5_text"


def transformer_config(source: Weights, config: PolicyConfig, dtype: torch.dtype, chunks: list[range]) -> Any:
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
    if is_hybrid(hf):
        optional |= {f"linear_{size}": getattr(hf, f"linear_{size}") for size in _DELTA_NET_SIZES}
        optional |= {"attention_output_gate": True, "gdn_kernel_backend": "torch"}
    if parallel.pipeline > 1:
        layout = [["decoder"] * len(own) for own in chunks]
        optional["pipeline_model_parallel_layout"] = [["embedding", *layout[0]], *layout[1:-1], [*layout[-1], "loss"]]
    if config.megatron_cfg.activation_checkpointing:
        optional |= {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=head_dim,
        softmax_scale=head_dim**-0.5,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        qk_layernorm=any(name.endswith(".q_norm.weight") for name in source.shapes),
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        use_te_activation_func=True,  # which only means that the MLP's function does the gating too
        add_bias_linear=False,
        add_qkv_bias=any(name.endswith(".q_proj.bias") for name in source.shapes),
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


def layer_specs(hf: Any, settings: Any, numbers: range, kernels: Kernels, in_layers: Kernels) -> Any:
    """The layers with these numbers. `in_layers` serves what `policy.compile` compiles, and `kernels` the rest."""
    window, count = getattr(hf, "sliding_window", None), hf.num_hidden_layers
    kinds = getattr(hf, "layer_types", None) or ["sliding_attention"] * count
    uses_window = hf.model_type != "llama"  # some Llama configs carry the key, which that model never reads
    windows = [window if uses_window and kind == "sliding_attention" else None for kind in kinds]
    norm: Any = partial(layers.Norm, in_layers, float(is_hybrid(hf)))  # Qwen3.5's scales by one plus its weight

    def spec(kind: str) -> Any:
        whole: Any = get_gpt_layer_local_spec(normalization="RMSNorm")
        layer, attention = whole.submodules, whole.submodules.self_attention.submodules
        layer.input_layernorm = layer.pre_mlp_layernorm = norm
        attention.core_attention = partial(layers.Attention, in_layers, windows)
        if settings.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = norm
        if settings.attention_output_gate:
            layer.self_attention.module = GatedAttention
        if kind == "linear_attention":
            out_norm = ModuleSpec(layers.Norm, {"kernels": in_layers, "offset": 0.0})
            modules = GatedDeltaNetSubmodules(ColumnParallelLinear, out_norm, RowParallelLinear)
            layer.self_attention = ModuleSpec(DeltaNet, {"kernels": in_layers}, modules)
        if settings.num_moe_experts:
            experts: Any = partial(Experts, kernels)
            layer.mlp = partial(Mixture, submodules=MoESubmodules(experts, router=ReplayingRouter))
        return whole

    return TransformerBlockSubmodules(layer_specs=[spec(kinds[number]) for number in numbers], layer_norm=norm)


def rope(hf: Any, device: torch.device) -> tuple[Tensor, float]:
    """Return RoPE's frequencies, and the factor on its cosines and sines."""
    if (kind := hf.rope_parameters["rope_type"]) != "default":
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](hf)
        return frequencies.to(device), amplitude
    share = hf.rope_parameters.get("partial_rotary_factor", 1) if is_hybrid(hf) else 1
    width = int(pretrained.head_dim(hf) * share)
    return (1 / hf.rope_parameters["rope_theta"] ** (torch.arange(0, width, 2).float() / width)).to(device), 1.0
