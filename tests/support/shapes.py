"""The configs of public models and of small ones of each architecture, for tests that need no weights."""

from transformers import AutoConfig

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_FEW_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
# For each name: the model type, the values of `_SIZES`, the vocabulary's size, and other settings.
SHAPES = {
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2), 151_936, {"tie_word_embeddings": True}),
    "Qwen/Qwen2.5-72B-Instruct": ("qwen2", (8192, 29_568, 80, 64, 8), 152_064, {}),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12_288, 36, 32, 8), 151_936, {"head_dim": 128}),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), 151_936, {"head_dim": 128, **_EXPERTS}),
    "Qwen/Qwen3-235B-A22B": (
        "qwen3_moe",
        (4096, 12_288, 94, 64, 4),
        151_936,
        {"head_dim": 128, **_EXPERTS, "moe_intermediate_size": 1536},
    ),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", (4096, 14_336, 32, 32, 8), 128_256, {}),
    "deepseek-ai/DeepSeek-V3": ("deepseek_v3", (7168, 18_432, 61, 128, 128), 129_280, {}),  # transformers' defaults
    "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": (
        "nemotron_h",
        (2688, 1856, 52, 32, 2),
        131_072,
        {"hybrid_override_pattern": "MEMEM*E" * 5 + "MEMEMEM*E" + "MEMEMEME", "mamba_num_heads": 64}
        | {"n_routed_experts": 128, "num_experts_per_tok": 6}
        | {"moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712},
    ),
    "small": ("qwen3", (256, 512, 2, 4, 2), 1024, {"head_dim": 64, "tie_word_embeddings": True}),
    "small_moe": ("qwen3_moe", (256, 512, 2, 4, 2), 1024, {"head_dim": 64, **_FEW_EXPERTS}),
    "small_delta": ("qwen3_5_text", (256, 512, 4, 4, 2), 1024, {"head_dim": 64}),
    "small_mamba2": (
        "bamba",
        (256, 512, 2, 4, 2),
        1024,
        {"mamba_n_heads": 8, "mamba_d_head": 64, "attn_layer_indices": [1]},
    ),
    "small_mamba": (
        "jamba",
        (256, 512, 2, 4, 2),
        1024,
        {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "num_experts_per_tok": 1},
    ),
    "small_conv": ("lfm2", (256, 512, 2, 4, 2), 1024, {"full_attn_idxs": [1]}),
    "small_sinks": ("gpt_oss", (256, 512, 2, 4, 2), 1024, {"head_dim": 64, "num_local_experts": 8}),
    "small_latent": (
        "deepseek_v3",
        (256, 512, 2, 4, 4),
        1024,
        {"q_lora_rank": 64, "kv_lora_rank": 64, "first_k_dense_replace": 1, "moe_intermediate_size": 64}
        | {"n_routed_experts": 32},
    ),
    "small_nemotron": (
        "nemotron_h",
        (256, 512, 4, 4, 2),
        1024,
        {"head_dim": 64, "mamba_num_heads": 8, "n_groups": 2}
        | {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 64},
    ),
    "small_chunks": (
        "llama4_text",
        (256, 512, 4, 4, 2),
        1024,
        {"head_dim": 64, "intermediate_size_mlp": 512, "attention_chunk_size": 256, "floor_scale": 256},
    ),
    "small_shared_keys": (
        "gemma4_text",
        (256, 512, 4, 4, 2),
        1024,
        {
            "vocab_size_per_layer_input": 1024,
            "num_kv_shared_layers": 2,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
        },
    ),
}


def shape(name, **changes):
    """Make the transformers config of one of `SHAPES`, with some settings changed."""
    model_type, sizes, vocabulary, others = SHAPES[name]
    settings = dict(zip(_SIZES, sizes, strict=True), vocab_size=vocabulary, max_position_embeddings=131_072, **others)
    return AutoConfig.for_model(model_type, **settings | changes)


def config_folder(parent, name, **changes):
    """Save that config alone in a folder under `parent`, and return the folder."""
    folder = parent / name
    shape(name, **changes).save_pretrained(folder)
    return str(folder)
