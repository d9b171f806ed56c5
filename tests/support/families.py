"""What each model family supports.

tests/policy/test_families.py checks every entry, and docs/generate.py makes the manual's table from them.
"""

from dataclasses import dataclass

AXES = {"dtensor": ("TP", "CP", "EP"), "megatron": ("TP", "CP", "PP", "EP")}  # that each worker has


@dataclass(frozen=True)
class Family:
    """One row of the table.

    Attributes:
        name: The family's usual name.
        model_type: Its `model_type` in transformers, for which `tests.support.tiny` builds a model.
        features: What its layers have besides plain attention.
        packs: Whether it trains without padding, and computes a shared prefix once.
        dtensor: The axes of parallelism that the DTensor worker takes for it, separated by spaces.
        megatron: The same for the Megatron worker. Empty if that worker does not train the family.
        lacks_sp_on: The worker, if any, that takes tensor parallelism only without sequence parallelism.
    """

    name: str
    model_type: str
    features: str
    packs: bool = True
    dtensor: str = ""
    megatron: str = ""
    lacks_sp_on: str | None = None

    def axes(self, worker: str) -> list[str]:
        """The axes that `worker`, a key of `AXES`, takes for this family."""
        return {"dtensor": self.dtensor, "megatron": self.megatron}[worker].split()


FAMILIES = [
    Family("Llama", "llama", "", dtensor="TP CP", megatron="TP CP PP"),
    Family("Mistral", "mistral", "Sliding windows", dtensor="TP CP", megatron="TP CP PP"),
    Family("Qwen2", "qwen2", "Sliding windows", dtensor="TP CP", megatron="TP CP PP"),
    Family("Qwen3", "qwen3", "", dtensor="TP CP", megatron="TP CP PP"),
    Family("Qwen3-MoE", "qwen3_moe", "Experts", dtensor="TP CP EP", megatron="TP CP PP EP"),
    Family("Mixtral", "mixtral", "Experts", dtensor="TP CP EP"),
    Family("DeepSeek-V3", "deepseek_v3", "Latent attention, experts", dtensor="CP EP"),
    Family("GPT-OSS", "gpt_oss", "Attention sinks, sliding windows, experts", dtensor="TP CP EP"),
    Family("Llama 4", "llama4_text", "Chunked attention, experts", dtensor="TP CP EP"),
    Family("Gemma 2", "gemma2", "Soft-capped logits, sliding windows", dtensor="TP CP"),
    Family("Gemma 4", "gemma4_text", "Per-layer head sizes, shared keys, experts", dtensor="CP EP"),
    Family("GPT-2", "gpt2", "", dtensor="CP"),
    Family("Qwen3.5", "qwen3_5_text", "Gated delta rule", dtensor="CP", megatron="TP CP PP"),
    Family("Qwen3.5-MoE", "qwen3_5_moe_text", "Gated delta rule, experts", dtensor="CP EP"),
    Family("Qwen3-Next", "qwen3_next", "Gated delta rule, experts", dtensor="CP EP"),
    Family("OLMo Hybrid", "olmo_hybrid", "Gated delta rule", dtensor="CP"),
    Family("Nemotron-H", "nemotron_h", "Mamba2, experts", dtensor="CP EP"),
    Family("Bamba", "bamba", "Mamba2", dtensor="CP"),
    Family("Falcon-H1", "falcon_h1", "Mamba2", dtensor="TP CP", lacks_sp_on="dtensor"),
    Family("Granite 4", "granitemoehybrid", "Mamba2, experts", dtensor="CP EP"),
    Family("Mamba2", "mamba2", "Mamba2, no attention", dtensor="CP"),
    Family("Jamba", "jamba", "Mamba", dtensor="CP"),
    Family("Mamba", "mamba", "Mamba, no attention", dtensor="CP"),
    Family("LFM2", "lfm2", "Convolutions", dtensor="CP"),
    Family("Kimi Linear", "kimi_linear", "Delta rule with per-channel decay, experts", packs=False, dtensor="EP"),
    Family("RecurrentGemma", "recurrent_gemma", "RG-LRU recurrence", packs=False),
    Family("BLOOM", "bloom", "ALiBi", packs=False),
]
