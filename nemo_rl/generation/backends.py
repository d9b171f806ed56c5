"""Choosing the engine, and checking before any starts that it can take these settings."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from nemo_rl.base.imports import heavy_imports
from nemo_rl.errors import UserError, nearest
from nemo_rl.generation.config import GenerationConfig, Transport, VllmConfig
from nemo_rl.generation.protocol import Engine, InFlight
from nemo_rl.generation.stops import Stops
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.generation.vllm.arguments import vllm_arguments
from nemo_rl.nn import pretrained
from nemo_rl.nn.config import LoRAConfig

REPLICA_NAME = "NEMO_RL_REPLICA"  # a variable that tells the replicas of a run apart
_KEY = "policy.generation."
# Arguments of vLLM that another key sets, or that must stay as the engine has them.
_SET_BY = {
    **{name: f"{_KEY}vllm_cfg.{name}" for name in VllmConfig.model_fields},
    "model": "policy.model_name",
    "hf_token": "the variable HF_TOKEN, which is never saved",
    "dtype": "policy.precision",
    "max_model_len": "policy.max_total_sequence_length",
    "max_lora_rank": "policy.lora.dim",
    "lora_target_modules": "policy.lora.target_modules",
    "lora_dtype": "policy.precision",
    "enable_sleep_mode": f"{_KEY}colocated.enabled",
    "weight_transfer_config": f"{_KEY}vllm_cfg.refit_transport",
}
_FIXED = (
    *("distributed_executor_backend", "data_parallel_size", "pipeline_parallel_size", "logprobs_mode"),
    *("skip_tokenizer_init", "generation_config", "override_generation_config"),
)


@dataclass(frozen=True)
class EngineSpec:
    make: Callable[[], Engine]
    memory_advice: str
    shares_gpus: bool = False  # whether it sleeps while the policy trains, and the policy offloads for it
    transport: Transport = "gloo"
    stored_as: Any = None  # the model's config, if the engine takes tensors as a model's files have them
    in_flight: InFlight = None


def engine_spec(
    config: GenerationConfig,
    on_gpus: bool,
    name: str,
    model: Any,
    precision: str,
    stops: Stops,
    max_length: int,
    with_experts: bool = False,
    in_flight: InFlight = None,
    has_policy: bool = False,
    adapter: LoRAConfig | None = None,
) -> EngineSpec:
    """`model` is the transformers config of the model `name`. `with_experts` fills in `Completion.experts`.

    `has_policy` says that a refit comes before the first request, so that the model's own weights are not needed.
    `adapter` is that policy's, whose factors the refits then bring.
    """
    if _backend(config, on_gpus) == "transformers":
        make = partial(TransformersEngine, name, precision, stops, config.batch_size, with_experts, in_flight, adapter)
        advice = f"Lower {_KEY}batch_size={config.batch_size}."
        return EngineSpec(make, advice, transport="gloo" if on_gpus else config.transport(False), in_flight=in_flight)
    check_vllm(config, on_gpus, model)
    if with_experts:
        _check_replay(config.vllm_kwargs)
    if (taken := sorted(config.vllm_kwargs.keys() & {"load_format", "hf_overrides"})) and pretrained.is_quantised(name):
        raise UserError(
            f"{_KEY}vllm_kwargs.{taken[0]} is needed to give vLLM a quantised model's plain form. Remove it."
        )
    return EngineSpec(
        partial(_build_vllm, name, precision, config, stops, max_length, with_experts, in_flight, has_policy, adapter),
        f"Lower {_KEY}vllm_cfg.gpu_memory_utilization, or raise its tensor_parallel_size.",
        config.colocated.enabled,
        config.transport(on_gpus),
        model,
        in_flight,
    )


def _backend(config: GenerationConfig, on_gpus: bool) -> str:
    backend, installed = config.backend, find_spec("vllm") is not None
    remedy = 'the vllm extra. In a clone, on Linux: pip install ".[vllm]"'
    if backend == "vllm" and not installed:
        raise UserError(f"{_KEY}backend=vllm needs {remedy}")
    if backend == "auto":
        backend = "vllm" if on_gpus and installed else "transformers"
        if on_gpus and not installed:
            print(f"Generating with transformers, which is slow. vLLM needs {remedy}")
    check_keys(config, backend)
    return backend


def check_keys(config: GenerationConfig, backend: str) -> None:
    if ignored := config.ignored_by(backend):
        raise UserError(
            f"{_KEY}{ignored[0]} would be ignored, because {_KEY}backend=auto means {backend} here. Remove it, or "
            "name the backend."
        )


def check_vllm(config: GenerationConfig, on_gpus: bool, model: Any) -> None:
    if not 0.01 <= config.temperature <= 2:  # vLLM refuses a higher one, and raises a lower one unlike the trainer
        raise UserError(f"vLLM needs {_KEY}temperature from 0.01 to 2. Change it, or set {_KEY}backend=transformers.")
    if config.transport(on_gpus) == "nccl" and not on_gpus:
        raise UserError(f"{_KEY}vllm_cfg.refit_transport=nccl needs GPUs. Set it to gloo.")
    if config.transport(on_gpus) == "nccl" and config.memory_share in (None, 1):
        raise UserError(
            f"With {_KEY}vllm_cfg.gpu_memory_utilization={config.memory_share or 'null'}, vLLM leaves no room on the "
            f"GPU for the buckets of a refit over nccl. Set it to auto, or set {_KEY}vllm_cfg.refit_transport=gloo."
        )
    if (size := config.vllm_cfg.tensor_parallel_size) > 1:
        layers = pretrained.layer_configs(model)
        heads = math.gcd(*(getattr(layer, "num_attention_heads", 0) for layer in layers))
        keys = sorted({getattr(layer, "num_key_value_heads", None) or heads for layer in layers})
        # Ranks may repeat a key head, but not split one.
        fitting = [n for n in range(1, heads + 1) if heads % n == 0 and all(0 in (k % n, n % k) for k in keys)]
        if heads and size not in fitting:
            raise UserError(
                f"{_KEY}vllm_cfg.tensor_parallel_size={size} does not suit the model's {heads} attention heads and "
                f"{' or '.join(map(str, keys))} key heads. These do: {', '.join(map(str, fitting))}."
            )
    if not isinstance(config.vllm_kwargs.get("kv_cache_memory_bytes") or 0, int):  # only vLLM's command line reads "4G"
        raise UserError(f"{_KEY}vllm_kwargs.kv_cache_memory_bytes must be a whole number of bytes, such as 4000000000.")
    for name in config.vllm_kwargs:
        if name in _SET_BY:
            raise UserError(f"{_KEY}vllm_kwargs.{name} is not for use here. Set {_SET_BY[name]}.")
        if name in _FIXED:
            raise UserError(f"{_KEY}vllm_kwargs.{name} cannot be set: training relies on its value. Remove it.")
        if name not in (known := vllm_arguments()):
            raise UserError(
                f"Unknown key {_KEY}vllm_kwargs.{name}. Did you mean {_KEY}vllm_kwargs.{nearest(name, known)}?"
            )


def _check_replay(arguments: Mapping[str, Any]) -> None:
    """vLLM keeps the experts that it chose beside its prefix cache, and records none under context parallelism."""
    needed = {"enable_return_routed_experts": True, "enable_prefix_caching": True}
    needed_sizes = {"decode_context_parallel_size": 1, "prefill_context_parallel_size": 1}
    for name, value in (needed | needed_sizes).items():
        if arguments.get(name) not in (None, value):
            raise UserError(
                f"With {_KEY}vllm_kwargs.{name}={str(arguments[name]).lower()}, vLLM cannot say which experts it "
                "chose. Remove it, or set policy.router_replay.enabled=false."
            )


def _build_vllm(*arguments: Any) -> Engine:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_NO_USAGE_STATS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    # vLLM 0.35 rewrites a file of its compile cache in place, where a replica that starts beside it may be reading.
    root = os.environ.get("VLLM_CACHE_ROOT", Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "vllm"))
    os.environ["VLLM_CACHE_ROOT"] = str(Path(root, f"replica_{os.environ.get(REPLICA_NAME, 0)}"))
    with heavy_imports():
        from nemo_rl.generation.vllm.engine import VllmEngine

    return VllmEngine(*arguments)
