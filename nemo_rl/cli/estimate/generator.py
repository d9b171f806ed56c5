"""The memory of one rank of the generator, from the model's sizes. Nothing of it is run."""

from dataclasses import dataclass
from typing import Any

from nemo_rl.cli.estimate.gpus import CONTEXT, GIB, Gpu
from nemo_rl.client.config import SamplingPolicyConfig
from nemo_rl.generation.backends import check_keys, check_vllm
from nemo_rl.nn import pretrained

VLLM_WORKSPACE = 4 * GIB  # for its context, activations and CUDA graphs; assumed, not measured
_KEY = "policy.generation.vllm_cfg."


@dataclass(frozen=True)
class GeneratorMemory:
    is_vllm: bool
    weights: int
    cache: int
    cache_tokens: int
    advice: list[str]  # empty if it fits
    remedy: str = ""  # for one that stays on the GPU, and leaves the policy too little


def generator_memory(policy: SamplingPolicyConfig, model: Any, gpu: Gpu, on_gpus: bool) -> GeneratorMemory:
    """Every layer is taken to cache the keys and values of all tokens."""
    config, length = policy.generation, policy.planned_length
    width = 4 if policy.precision == "float32" or (policy.precision == "auto" and not on_gpus) else 2
    ranks = config.vllm_cfg.tensor_parallel_size
    is_vllm = config.backend == "vllm" or (config.backend == "auto" and on_gpus)
    held = (own for own in pretrained.meta_model(model).parameters() if own.requires_grad or not is_vllm)  # no towers
    weights = width * sum(own.numel() for own in held) // ranks
    per_token = max(1, 2 * width * sum(_key_width(layer, ranks) for layer in pretrained.layer_configs(model)))

    if not is_vllm:
        check_keys(config, "transformers")
        tokens = config.batch_size * length
        size = weights + tokens * per_token
        advice = [f"The generator takes {size / GIB:.1f} GiB. Lower policy.generation.batch_size={config.batch_size}."]
        return GeneratorMemory(False, weights, tokens * per_token, tokens, advice * (size > gpu.memory), advice[0])

    check_keys(config, "vllm")
    check_vllm(config, on_gpus, model)
    share, stated = config.memory_share or 1.0, config.vllm_kwargs.get("kv_cache_memory_bytes")
    cache = stated or int(share * gpu.memory) - weights - VLLM_WORKSPACE
    spare = gpu.memory - weights - VLLM_WORKSPACE
    cache = max(0, min(cache, spare))
    advice = [
        f"vLLM's weights take {weights / GIB:.1f} GiB of its {share * gpu.gib:.1f}, which leaves no cache for "
        f"{length:,} tokens. Raise {_KEY}tensor_parallel_size={ranks}, or {_KEY}gpu_memory_utilization."
    ] * (cache < length * per_token)
    if on_gpus and config.colocated.enabled and cache > max(0, spare - CONTEXT):
        key = "policy.generation.vllm_kwargs.kv_cache_memory_bytes" if stated else f"{_KEY}gpu_memory_utilization"
        advice.append(f"vLLM leaves less than {CONTEXT // GIB} GiB for the policy's process. Lower {key}.")
    return GeneratorMemory(True, weights, cache, cache // per_token, advice)


def _key_width(layer: Any, ranks: int) -> int:
    heads = getattr(layer, "num_key_value_heads", None) or getattr(layer, "num_attention_heads", 0)
    return -(-heads // ranks) * pretrained.head_dim(layer)
