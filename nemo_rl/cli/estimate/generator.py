"""The GPU memory of one rank of the generator. It is calculated from the model's sizes, and nothing is simulated."""

from collections.abc import Collection
from dataclasses import dataclass
from math import ceil
from typing import Any

from nemo_rl.cli.estimate.gpus import GIB, PROCESS_OVERHEAD, Gpu
from nemo_rl.cli.estimate.processes import TowerReport
from nemo_rl.client.config import SamplingPolicyConfig
from nemo_rl.generation.backends import check_keys, check_vllm
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.nn import lora, pretrained

VLLM_WORKSPACE = 4 * GIB  # for vLLM's CUDA context, activations and CUDA graphs; assumed, not measured
_UTILIZATION_KEY = "policy.generation.vllm_cfg.gpu_memory_utilization"


@dataclass(frozen=True)
class GeneratorMemory:
    """What one rank of the generator holds on its GPU."""

    is_vllm: bool
    weights: int  # bytes, including any vision tower, and the transformers engine's LoRA adapter
    cache: int  # bytes of the KV cache
    cache_tokens: int  # the tokens that fit in the cache
    advice: list[str]  # empty if the generator fits
    # Advice for when the generator fits, but leaves the policy too little. vLLM needs none, as it sleeps in training.
    how_to_shrink: str = ""


def uses_vllm(config: GenerationConfig, on_gpus: bool) -> bool:
    return config.backend == "vllm" or (config.backend == "auto" and on_gpus)


def check_generator(config: GenerationConfig, model_config: Any, on_gpus: bool) -> None:
    """Raise `UserError` for a generation config that a run would refuse."""
    if uses_vllm(config, on_gpus):
        check_keys(config, "vllm")
        check_vllm(config, on_gpus, model_config)
    else:
        check_keys(config, "transformers")


def generator_memory(
    policy: SamplingPolicyConfig,
    model_config: Any,
    gpu: Gpu,
    on_gpus: bool,
    tower: TowerReport | None = None,
    models: Collection[str] = ("policy",),
) -> GeneratorMemory:
    """Calculate the generator's memory. Every layer is taken to cache the keys and values of all tokens.

    `tower` is the policy's vision tower, if the job has images. The engine has a whole copy of it. `models` names
    all of the job's models, each of which keeps a process on the GPU of a colocated vLLM.
    """
    config = policy.generation
    is_vllm = uses_vllm(config, on_gpus)
    is_float32 = policy.precision == "float32" or (policy.precision == "auto" and not on_gpus)
    bytes_per_value = 4 if is_float32 else 2
    ranks = config.vllm_cfg.tensor_parallel_size

    model = pretrained.meta_model(model_config)
    parameters = list(model.parameters())
    if is_vllm:  # vLLM's model has no towers, which are the frozen parameters
        parameters = [parameter for parameter in parameters if parameter.requires_grad]
    weights = bytes_per_value * sum(parameter.numel() for parameter in parameters) // ranks
    keys_per_token = sum(_key_width(layer, ranks) for layer in pretrained.layer_configs(model_config))
    cache_per_token = max(1, 2 * bytes_per_value * keys_per_token)  # keys and values

    if is_vllm:
        return _vllm_memory(policy, gpu, on_gpus, weights, cache_per_token, tower=tower, models=models)
    if tower and pretrained.leaves_towers_out(model_config):
        weights += tower.weights
    weights += bytes_per_value * sum(shape.numel() for shape in lora.factor_shapes(model, policy.lora).values())
    return _transformers_memory(policy, gpu, weights, cache_per_token)


def _transformers_memory(policy: SamplingPolicyConfig, gpu: Gpu, weights: int, cache_per_token: int) -> GeneratorMemory:
    """The memory of the transformers engine, which caches one batch of sequences of the greatest length."""
    batch_size = policy.generation.batch_size
    tokens = batch_size * policy.planned_length
    cache = tokens * cache_per_token
    total = weights + cache
    how_to_shrink = f"The generator takes {total / GIB:.1f} GiB. Lower policy.generation.batch_size={batch_size}."
    return GeneratorMemory(
        is_vllm=False,
        weights=weights,
        cache=cache,
        cache_tokens=tokens,
        advice=[how_to_shrink] if total > gpu.memory else [],
        how_to_shrink=how_to_shrink,
    )


def _vllm_memory(
    policy: SamplingPolicyConfig,
    gpu: Gpu,
    on_gpus: bool,
    weights: int,
    cache_per_token: int,
    *,
    tower: TowerReport | None,
    models: Collection[str],
) -> GeneratorMemory:
    """The memory of a vLLM rank. Its cache has a configured size, or fills the rest of vLLM's share of the GPU.

    A vision tower runs beside vLLM, outside that share.
    """
    config = policy.generation
    share = config.memory_share or 1.0
    stated_cache = config.vllm_kwargs.get("kv_cache_memory_bytes")
    wanted_cache = stated_cache or int(share * gpu.memory) - weights - VLLM_WORKSPACE
    largest_cache = gpu.memory - weights - VLLM_WORKSPACE
    cache = max(0, min(wanted_cache, largest_cache))

    advice = []
    if cache < policy.planned_length * cache_per_token:
        advice.append(
            f"vLLM's weights take {weights / GIB:.1f} GiB of its {share * gpu.gib:.1f}, which leaves no cache for "
            f"{policy.planned_length:,} tokens. Raise policy.generation.vllm_cfg.tensor_parallel_size="
            f"{config.vllm_cfg.tensor_parallel_size}, or {_UTILIZATION_KEY}."
        )
    key = "policy.generation.vllm_kwargs.kv_cache_memory_bytes" if stated_cache else _UTILIZATION_KEY
    model_processes = PROCESS_OVERHEAD * len(models) if on_gpus and config.colocated.enabled else 0
    tower_bytes = tower.weights + tower.forward_peak if tower else 0
    if cache > max(0, largest_cache - model_processes):
        whose = f"the processes of {' and '.join(models)}" if len(models) > 1 else "the policy's process"
        advice.append(f"vLLM leaves less than {PROCESS_OVERHEAD * len(models) // GIB} GiB for {whose}. Lower {key}.")
    elif on_gpus and cache > max(0, largest_cache - model_processes - tower_bytes):
        advice.append(f"vLLM leaves less than {tower_bytes / GIB:.1f} GiB for the vision tower. Lower {key}.")
    if tower:
        weights += tower.weights
    tokens = cache // cache_per_token
    return GeneratorMemory(is_vllm=True, weights=weights, cache=cache, cache_tokens=tokens, advice=advice)


def _key_width(layer_config: Any, ranks: int) -> int:
    """The number of values in one token's keys, in one layer, on one tensor-parallel rank."""
    heads = getattr(layer_config, "num_key_value_heads", None) or getattr(layer_config, "num_attention_heads", 0)
    return ceil(heads / ranks) * pretrained.head_dim(layer_config)
