"""The importer's rules for `policy`: lengths, generation, parallelism, LoRA, the optimizer and its schedule.

Each rule's docstring names the keys of the recipe that it is for. table.py assigns them, also to the keys of the same
names in `value` and `teacher`.
"""

import re
from math import ceil
from typing import Any

from nemo_rl.checkpoint.source_files import CONFIG, config_files
from nemo_rl.cli.importer.outcomes import (
    ALWAYS_DONE_HERE,
    OFF,
    SPEED_ONLY,
    Entry,
    Outcome,
    carry,
    dropped,
    only,
    refused,
    set_to,
    translated,
)

_MAX_LENGTH = "policy.max_total_sequence_length"
_NOT_A_LOWER_LIMIT = "no lower than the limit of a whole sequence"
# The layers of transformers that each of Megatron's fused layers stands for.
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


# Lengths and generation


def max_new_tokens(entry: Entry) -> Outcome:
    """`policy.generation.max_new_tokens`, which may exceed the limit of a whole sequence in NeMo RL, but not here."""
    limits = [limit for limit in (entry.value, entry.recipe.get(_MAX_LENGTH)) if limit]
    return set_to(entry, min(limits))


def engine_length(entry: Entry) -> Outcome:
    """`policy.generation.vllm_cfg.max_model_len`."""
    if entry.value is None or entry.value >= entry.recipe.get(_MAX_LENGTH):
        return dropped(_NOT_A_LOWER_LIMIT)
    return refused(f"one limit serves generator and trainer. Lower {_MAX_LENGTH} to it")


def input_length(entry: Entry) -> Outcome:
    """`data.max_input_seq_length`. It limits the prompt if the job samples, and otherwise the whole sequence."""
    if entry.value is None or entry.value >= entry.recipe.get(_MAX_LENGTH):
        return dropped(_NOT_A_LOWER_LIMIT)
    return carry(entry) if entry.recipe.has_generation else translated({_MAX_LENGTH: entry.value})


def micro_batch_size(entry: Entry) -> Outcome:
    """`train_micro_batch_size`. The imported job always packs, with the token budget of the recipe's batching mode."""
    max_length = entry.recipe.get(_MAX_LENGTH)
    tokens = None
    if entry.sibling("sequence_packing.enabled"):
        tokens = entry.sibling("sequence_packing.train_mb_tokens")
    elif entry.sibling("dynamic_batching.enabled"):
        tokens = entry.sibling("dynamic_batching.train_mb_tokens")
    tokens = int(max(tokens or entry.value * max_length, max_length))
    return translated({f"{entry.section}.sequence_packing.train_mb_tokens": ceil(tokens / 64) * 64})


def kv_cache_dtype(entry: Entry) -> Outcome:
    """`policy.generation.vllm_cfg.kv_cache_dtype`."""
    if entry.value == "auto":
        return dropped(ALWAYS_DONE_HERE)
    return translated({"policy.generation.vllm_kwargs.kv_cache_dtype": entry.value})


def generator_resources(entry: Entry) -> Outcome:
    """`policy.generation.colocated.resources.*`, which apply only to a generator on separate GPUs."""
    return dropped(OFF) if entry.recipe.get("policy.generation.colocated.enabled", True) else carry(entry)


# The model and its parallelism


def tokenizer_name(entry: Entry) -> Outcome:
    """`policy.tokenizer.name`."""
    return dropped(ALWAYS_DONE_HERE) if entry.value == entry.recipe.get("policy.model_name") else carry(entry)


def reward_model_head(entry: Entry) -> Outcome:
    """`policy.reward_model_cfg.enabled`. Here the algorithm decides whether the model has a reward head."""
    return only(entry.recipe.algorithm == "rm", lacking="this head")(entry)


def inherited_by_critic(entry: Entry) -> Outcome:
    """`value.model_name` and `value.train_global_batch_size`. Unset, they follow later changes to the policy's."""
    policys_key = f"policy.{entry.name}"
    if entry.value in (None, entry.recipe.get(policys_key)):
        return translated({}, f"unset, which means {policys_key}")
    return carry(entry)


def megatron_enabled(entry: Entry) -> Outcome:
    """`megatron_cfg.enabled`."""
    families = "The Megatron worker trains Llama, Mistral, Qwen2, Qwen3 and dense Qwen3.5. Other models need DTensor."
    return Outcome("carried", {entry.key: entry.value}, warning=families)


def tensor_parallel_size(entry: Entry) -> Outcome:
    """`dtensor_cfg.tensor_parallel_size`."""
    if entry.sibling("expert_parallel_size", 1) > 1:
        return dropped("experts and tensors are not both split")
    return carry(entry)


def sequence_parallel(entry: Entry) -> Outcome:
    """`sequence_parallel` of either worker.

    It has an effect only with tensor parallelism. Megatron requires it if tensor and expert parallelism are both on.
    """
    megatron_splits_tensors = entry.sibling("tensor_model_parallel_size", 1) > 1
    if megatron_splits_tensors and entry.sibling("expert_model_parallel_size", 1) > 1:
        return set_to(entry, True)
    dtensor_splits_tensors = (
        entry.sibling("tensor_parallel_size", 1) > 1 and entry.sibling("expert_parallel_size", 1) == 1
    )
    return carry(entry) if dtensor_splits_tensors or megatron_splits_tensors else dropped(SPEED_ONLY)


def expert_balancing(entry: Entry) -> Outcome:
    """Megatron's three keys for balancing the experts' load, which recipes of dense models set too."""
    loss_type = entry.sibling("moe_router_load_balancing_type", "none")
    loss_weight = entry.sibling("moe_aux_loss_coeff")
    is_about_loss = entry.name != "moe_router_bias_update_rate"
    if not entry.value or (is_about_loss and (loss_type == "none" or loss_weight == 0)):
        return dropped(OFF)
    if is_about_loss and loss_weight and loss_type == "seq_aux_loss":
        return translated({f"{entry.section}.moe_aux_loss_coeff": loss_weight})
    model_name = entry.recipe.get(f"{entry.model}.model_name") or entry.recipe.get("policy.model_name")
    if entry.sibling("expert_model_parallel_size", 1) == 1 and _is_known_dense(model_name):
        return dropped("only for a model with experts")
    neutral_value = "none" if entry.name == "moe_router_load_balancing_type" else 0
    return refused(
        "experts are balanced here only by moe_router_load_balancing_type=seq_aux_loss, with a weight. "
        f"If the model has no experts, set it to {neutral_value}"
    )


def _is_known_dense(model_name: str) -> bool:
    """Whether the model's config is on this machine, and says nothing of experts."""
    content = config_files(model_name).get(CONFIG)
    return content is not None and not re.search(rb"expert|moe", content)


def lora_targets(entry: Entry) -> Outcome:
    """LoRA's `target_modules`, of either worker."""
    if not entry.value or entry.sibling("match_all_linear"):
        return dropped(ALWAYS_DONE_HERE)
    patterns = [entry.value] if isinstance(entry.value, str) else entry.value
    targets: list[str] = []
    for pattern in patterns:
        name = pattern.removeprefix("*.")
        if "*" in name:
            return refused("layers are chosen by the endings of their names, not by patterns")
        targets += _MEGATRON_LAYERS.get(name, [name])
    return translated({f"{entry.model}.lora.target_modules": targets})


# The optimizer and its schedule. NeMo RL has separate keys for each worker.


def torch_optimizer(entry: Entry) -> Outcome:
    """`policy.optimizer.name`."""
    if str(entry.value).endswith("FusedAdam"):  # it takes AdamW's arguments, and computes the same
        return translated({entry.key: "torch.optim.AdamW"}, "its state is kept in float32")
    if str(entry.value).startswith("torch.optim."):
        return carry(entry)
    return Outcome("carried", {entry.key: entry.value}, warning=f"{entry.value} must be installed.")


def megatron_optimizer(entry: Entry) -> Outcome:
    """`policy.megatron_cfg.optimizer.optimizer`, with the hyperparameters beside it."""
    if entry.value == "adam":
        betas = [entry.sibling("adam_beta1", 0.9), entry.sibling("adam_beta2", 0.999)]
        return translated(
            {
                f"{entry.model}.optimizer.name": "torch.optim.AdamW",
                f"{entry.model}.optimizer.kwargs.betas": betas,
                f"{entry.model}.optimizer.kwargs.eps": entry.sibling("adam_eps", 1e-8),
            }
        )
    if entry.value == "sgd":
        momentum = entry.sibling("sgd_momentum", 0.9)
        return translated(
            {f"{entry.model}.optimizer.name": "torch.optim.SGD", f"{entry.model}.optimizer.kwargs.momentum": momentum}
        )
    return refused("the Megatron worker takes Adam or SGD")


def start_weight_decay(entry: Entry) -> Outcome:
    """`policy.megatron_cfg.scheduler.start_weight_decay`."""
    return only(entry.sibling("end_weight_decay"), lacking="a schedule of weight decay")(entry)


def torch_schedule(entry: Entry) -> Outcome:
    """`policy.scheduler`, which is one of torch's schedulers, or a list of them with their milestones.

    What can be imported is an optional linear warm-up, followed by at most one more scheduler.
    """
    recipe = entry.recipe
    parts = recipe.get(f"{entry.model}.scheduler") or []
    if not isinstance(parts, list):
        parts = [parts]
    # Each phase is the name of a scheduler's class, and its arguments.
    phases = [(part["name"].rpartition(".")[2], part.get("kwargs") or {}) for part in parts if "name" in part]
    milestones = [step for part in parts for step in part.get("milestones", [])]

    values: dict[str, Any] = {}
    if phases and phases[0][0] == "LinearLR" and phases[0][1].get("end_factor", 1) == 1:
        _, arguments = phases.pop(0)
        warm_up_steps = arguments.get("total_iters", 5)  # the defaults are torch's
        if milestones != ([warm_up_steps] if phases else []):
            return refused("a warm-up that does not end at its milestone is not offered")
        values = _warm_up(entry, warm_up_steps, start_ratio=arguments.get("start_factor", 1 / 3))
    match phases:
        case [] | [("ConstantLR", {"factor": 1})]:
            pass
        case [("CosineAnnealingLR", arguments)]:
            end_ratio = arguments.get("eta_min", 0) / recipe.get(f"{entry.model}.optimizer.kwargs.lr")
            values |= _decay(entry, "cosine", arguments["T_max"], end_ratio)
        case [("LinearLR", {"start_factor": 1} as arguments)]:
            values |= _decay(entry, "linear", arguments.get("total_iters", 5), arguments["end_factor"])
        case _:
            return refused("a schedule here is a linear warm-up, and then constant, linear or cosine")
    return translated(values) if values else dropped(ALWAYS_DONE_HERE)


def megatron_schedule(entry: Entry) -> Outcome:
    """`policy.megatron_cfg.scheduler.lr_decay_style`, with the steps and rates that go with it."""
    recipe = entry.recipe
    peak_lr = recipe.get(f"{entry.model}.megatron_cfg.optimizer.lr")
    warm_up_steps = entry.sibling("lr_warmup_iters", 0)
    values: dict[str, Any] = {}
    if warm_up_steps:
        values = _warm_up(entry, warm_up_steps, start_ratio=entry.sibling("lr_warmup_init", 0) / peak_lr)
    if entry.value in ("linear", "cosine"):
        last_step = entry.sibling("lr_decay_iters")  # Megatron's count includes the warm-up
        decay_steps = last_step - warm_up_steps if last_step else last_step
        end_ratio = recipe.get(f"{entry.model}.megatron_cfg.optimizer.min_lr", 0) / peak_lr
        values |= _decay(entry, entry.value, decay_steps, end_ratio)
    elif entry.value != "constant":
        return refused("the rate here is constant, or decays linearly or by a cosine")
    return translated(values) if values else dropped(ALWAYS_DONE_HERE)


def _warm_up(entry: Entry, steps: int, start_ratio: float) -> dict[str, Any]:
    if not steps:
        return {}
    return {
        f"{entry.model}.scheduler.warmup_steps": _in_optimizer_steps(entry, steps),
        f"{entry.model}.scheduler.warmup_start_ratio": _rounded(start_ratio),
    }


def _decay(entry: Entry, shape: str, steps: int | None, end_ratio: float) -> dict[str, Any]:
    return {
        f"{entry.model}.scheduler.name": shape,
        f"{entry.model}.scheduler.decay_steps": None if steps is None else _in_optimizer_steps(entry, steps),
        f"{entry.model}.scheduler.min_lr_ratio": _rounded(end_ratio),
    }


def _in_optimizer_steps(entry: Entry, steps: int) -> int:
    """Convert passes over a step's batch, which NeMo RL's schedules count, to optimizer steps, which ours count.

    A step of the loop has one such pass, or in PPO one for each epoch. A pass may have several optimizer steps.
    """
    recipe = entry.recipe
    loop = recipe.sections[recipe.algorithm]
    rollouts_per_step = loop.get("num_prompts_per_step", 0) * loop.get("num_generations_per_prompt", 1)
    policys_batch_size = recipe.get("policy.train_global_batch_size", rollouts_per_step or 1)
    batch_size = recipe.get(f"{entry.model}.train_global_batch_size", policys_batch_size)
    return steps * max(1, rollouts_per_step // batch_size)


def _rounded(ratio: float) -> float:
    """Remove the noise of floating-point division, so that the file says 0.1 and not 0.09999999999999999."""
    return float(f"{ratio:.12g}")
