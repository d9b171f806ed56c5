"""The sizes of public models, as a folder with only a config.json."""

from transformers import AutoConfig

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_FEW_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
SHAPES = {
    "Qwen/Qwen2.5-1.5B-Instruct": ("qwen2", (1536, 8960, 28, 12, 2), 151_936, {"tie_word_embeddings": True}),
    "Qwen/Qwen2.5-72B-Instruct": ("qwen2", (8192, 29_568, 80, 64, 8), 152_064, {}),
    "Qwen/Qwen3-8B": ("qwen3", (4096, 12_288, 36, 32, 8), 151_936, {"head_dim": 128}),
    "Qwen/Qwen3-30B-A3B": ("qwen3_moe", (2048, 6144, 48, 32, 4), 151_936, {"head_dim": 128, **_EXPERTS}),
    "meta-llama/Llama-3.1-8B-Instruct": ("llama", (4096, 14_336, 32, 32, 8), 128_256, {}),
    "small": ("qwen3", (256, 512, 2, 4, 2), 1024, {"head_dim": 64, "tie_word_embeddings": True}),
    "small_moe": ("qwen3_moe", (256, 512, 2, 4, 2), 1024, {"head_dim": 64, **_FEW_EXPERTS}),
}


def shape(name, **changes):
    kind, sizes, vocabulary, rest = SHAPES[name]
    settings = dict(zip(_SIZES, sizes, strict=True), vocab_size=vocabulary, max_position_embeddings=131_072, **rest)
    return AutoConfig.for_model(kind, **settings | changes)


def config_folder(parent, name, **changes):
    shape(name, **changes).save_pretrained(folder := parent / name)
    return str(folder)
