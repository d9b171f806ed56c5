"""Choosing the worker, and checking before any starts that it can take this model in this layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import distributions
from math import gcd
from typing import Any

from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained
from nemo_rl.nn.experts import expert_layers
from nemo_rl.nn.fp8 import fp8_layers
from nemo_rl.policy.batching import memory_advice
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.expert_parallel import check_spreadable
from nemo_rl.policy.dtensor.sharding import layers_of
from nemo_rl.policy.dtensor.tensor_parallel import check_splittable
from nemo_rl.policy.dtensor.worker import DTensorPolicyWorker
from nemo_rl.policy.megatron.importing import import_megatron
from nemo_rl.policy.megatron.mapping import check_supported
from nemo_rl.policy.megatron.stages import chunk_layers
from nemo_rl.policy.worker import PolicyWorker

# Megatron's distributed optimizer splits parameters at any element, so it needs an elementwise update.
_ELEMENTWISE = ("AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")


@dataclass(frozen=True)
class WorkerSpec:
    config: PolicyConfig
    with_reference: bool = False
    seed: int = 0

    @property
    def make(self) -> Callable[[], PolicyWorker]:
        return partial(build_worker, self.config, self.with_reference, self.seed)

    @property
    def memory_advice(self) -> str:
        return memory_advice(self.config)


def build_worker(config: PolicyConfig, with_reference: bool = False, seed: int = 0) -> PolicyWorker:
    if not config.megatron_cfg.enabled:
        return DTensorPolicyWorker(config, with_reference, seed)
    import_megatron()  # an extra, and slow to import
    from nemo_rl.policy.megatron.worker import MegatronPolicyWorker

    return MegatronPolicyWorker(config, with_reference, seed)


def check_backend(config: PolicyConfig, model: Any) -> None:
    """Refuse a model, given as its transformers config, that the chosen worker cannot train in this layout."""
    parallel, keys, text = config.parallelism, config.parallel_keys, model.get_text_config()
    if config.megatron_cfg.enabled:
        _check_megatron(config, model)
    elif parallel.tensor > 1:
        check_splittable(layers_of(pretrained.meta_model(model)))
    elif parallel.expert > 1:
        _check_divides(keys["expert"], parallel.expert, {"experts": check_spreadable(pretrained.meta_model(model))})
    if config.router_replay.enabled and not expert_layers(pretrained.meta_model(model)):
        raise UserError(
            "This model has no experts that transformers stacks in one tensor, so there are no choices to replay. "
            "Set policy.router_replay.enabled=false."
        )
    if parallel.tensor > 1:
        has_own_experts = config.megatron_cfg.enabled and pretrained.num_experts(model)
        sizes = {
            "attention heads": text.num_attention_heads,
            "key heads": getattr(text, "num_key_value_heads", None) or text.num_attention_heads,
            "MLP units": text.moe_intermediate_size if has_own_experts else text.intermediate_size,
        }
        if config.megatron_cfg.enabled and hasattr(text, "linear_num_key_heads"):
            sizes["key heads of the delta net"] = text.linear_num_key_heads
        _check_divides(keys["tensor"], parallel.tensor, sizes)
    if config.fp8:
        _require("torchao", "policy.fp8", extra="fp8")
        fp8_layers(pretrained.meta_model(model), parallel.tensor)


def _check_megatron(config: PolicyConfig, model: Any) -> None:
    megatron, keys, prefix = config.megatron_cfg, config.parallel_keys, "policy.megatron_cfg."
    check_supported(model)
    _require("megatron-core", prefix + "enabled", extra="mcore")
    if config.optimizer.name.removeprefix("torch.optim.") not in _ELEMENTWISE:
        raise UserError(
            f"policy.optimizer.name={config.optimizer.name} may need whole tensors, which Megatron's distributed "
            f"optimizer does not keep. Choose one of torch's {', '.join(_ELEMENTWISE)}, or set {prefix}enabled=false."
        )
    text = model.get_text_config()
    chunk_layers(megatron, text.num_hidden_layers)
    if not (experts := pretrained.num_experts(model)):
        if megatron.expert_model_parallel_size > 1 or megatron.moe_aux_loss_coeff:
            raise UserError(f"This model has no experts. Set {keys['expert']}=1 and {prefix}moe_aux_loss_coeff=0.")
        return
    _check_divides(keys["expert"], megatron.expert_model_parallel_size, {"experts": experts})
    if megatron.moe_token_dispatcher_type != "alltoall":
        raise UserError(
            f"Ranks route different numbers of tokens, so this model needs {prefix}moe_token_dispatcher_type=alltoall."
        )
    if megatron.tensor_model_parallel_size > 1 and not megatron.sequence_parallel:
        raise UserError(f"With experts, {keys['tensor']} above 1 needs {prefix}sequence_parallel=true.")


def _check_divides(key: str, size: int, counts: dict[str, int]) -> None:
    common = gcd(*counts.values())
    if common % size:
        have = ", ".join(f"{count} {what}" for what, count in counts.items())
        fitting = ", ".join(str(other) for other in range(1, common + 1) if common % other == 0)
        raise UserError(f"{key}={size} must divide the model's {have}. These do: {fitting}.")


def _require(package: str, key: str, extra: str) -> None:
    if next(iter(distributions(name=package)), None) is None:
        raise UserError(f'{key}=true needs the {extra} extra. In a clone, on Linux: pip install ".[{extra}]"')
