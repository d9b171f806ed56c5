"""What each model family supports on the DTensor worker.

tests/policy/test_families.py checks every entry, and docs/generate.py makes the manual's table from them. The Megatron
worker's families are the files in nemo_rl/policy/megatron/families.
"""

from dataclasses import dataclass

AXES = ("TP", "CP", "EP")


@dataclass(frozen=True)
class Family:
    """One row of the table.

    Attributes:
        name: The family's usual name.
        model_type: Its `model_type` in transformers, for which `tests.support.tiny` builds a model.
        features: What its layers have besides plain attention.
        packs: Whether it trains without padding, and computes a shared prefix once.
        dtensor: The axes of parallelism that the DTensor worker takes for it, separated by spaces.
        takes_sp: Whether its tensor parallelism there includes sequence parallelism.
    """

    name: str
    model_type: str
    features: str
    packs: bool = True
    dtensor: str = ""
    takes_sp: bool = True


FAMILIES = [
    Family("Llama", "llama", "", dtensor="TP CP"),
    Family("Mistral", "mistral", "Sliding windows", dtensor="TP CP"),
    Family("Qwen2", "qwen2", "Sliding windows", dtensor="TP CP"),
    Family("Qwen3", "qwen3", "", dtensor="TP CP"),
    Family("Qwen3-MoE", "qwen3_moe", "Experts", dtensor="TP CP EP"),
    Family("Mixtral", "mixtral", "Experts", dtensor="TP CP EP"),
    Family("DeepSeek-V3, Moonlight", "deepseek_v3", "Latent attention, experts", dtensor="CP EP"),
    Family("GLM-4-MoE", "glm4_moe", "Experts", dtensor="TP CP EP"),
    Family("GPT-OSS", "gpt_oss", "Attention sinks, sliding windows, experts", dtensor="TP CP EP"),
    Family("Llama 4", "llama4_text", "Chunked attention, experts", dtensor="TP CP EP"),
    Family("Gemma 2", "gemma2", "Soft-capped logits, sliding windows", dtensor="TP CP"),
    Family("Gemma 4", "gemma4_text", "Per-layer head sizes, shared keys, experts", dtensor="CP EP"),
    Family("GPT-2", "gpt2", "", dtensor="CP"),
    Family("Qwen3.5", "qwen3_5_text", "Gated delta rule", dtensor="CP"),
    Family("Qwen3.5-MoE", "qwen3_5_moe_text", "Gated delta rule, experts", dtensor="CP EP"),
    Family("Qwen3-Next", "qwen3_next", "Gated delta rule, experts", dtensor="CP EP"),
    Family("OLMo Hybrid", "olmo_hybrid", "Gated delta rule", dtensor="CP"),
    Family("Nemotron-H", "nemotron_h", "Mamba2, experts", dtensor="CP EP"),
    Family("Bamba", "bamba", "Mamba2", dtensor="CP"),
    Family("Falcon-H1", "falcon_h1", "Mamba2", dtensor="TP CP", takes_sp=False),
    Family("Granite 4", "granitemoehybrid", "Mamba2, experts", dtensor="CP EP"),
    Family("Mamba2", "mamba2", "Mamba2, no attention", dtensor="CP"),
    Family("Jamba", "jamba", "Mamba", dtensor="CP"),
    Family("Mamba", "mamba", "Mamba, no attention", dtensor="CP"),
    Family("LFM2", "lfm2", "Convolutions", dtensor="CP"),
    Family("Kimi Linear", "kimi_linear", "Delta rule with per-channel decay, experts", packs=False, dtensor="EP"),
    Family("RecurrentGemma", "recurrent_gemma", "RG-LRU recurrence", packs=False),
    Family("BLOOM", "bloom", "ALiBi", packs=False),
]
