"""Rules whose result depends on other keys of the recipe."""

import re
from math import gcd

from nemo_rl.checkpoint.source_files import CONFIG, config_files
from nemo_rl.cli.importer.verdicts import (
    AS_HERE,
    OFF,
    SPEED,
    Entry,
    Fate,
    carry,
    dropped,
    only,
    refused,
    to,
    translated,
)

_LENGTH = "policy.max_total_sequence_length"
_NO_LIMIT = "no lower than the limit of a whole sequence"
_MEGATRON_LAYERS = {
    "linear_qkv": ["q_proj", "k_proj", "v_proj"],
    "linear_proj": ["o_proj"],
    "linear_fc1": ["gate_proj", "up_proj"],
    "linear_fc2": ["down_proj"],
}


def max_new_tokens(entry: Entry) -> Fate:
    return to(entry.key, lambda tokens: min(filter(None, (tokens, entry.recipe.get(_LENGTH)))))(entry)


def limit(entry: Entry) -> Fate:
    if entry.value == 0:
        return refused("a run takes at least one step")
    return to(entry.key, lambda count: count if count and count > 0 else None)(entry)


def engine_length(entry: Entry) -> Fate:
    if entry.value is None or entry.value >= entry.recipe.get(_LENGTH):
        return dropped(_NO_LIMIT)
    return refused(f"one limit serves generator and trainer. Lower {_LENGTH} to it")


def input_length(entry: Entry) -> Fate:
    if entry.value is None or entry.value >= entry.recipe.get(_LENGTH):
        return dropped(_NO_LIMIT)
    return carry(entry) if entry.recipe.get("policy.generation") else translated({_LENGTH: entry.value})


def micro_batch(entry: Entry) -> Fate:
    """Everything is packed here, under the budget that the recipe's mode had."""
    length, mode = entry.beside("max_total_sequence_length"), "sequence_packing"
    mode = mode if entry.beside(f"{mode}.enabled") else "dynamic_batching"
    stated = entry.beside(f"{mode}.train_mb_tokens") if entry.beside(f"{mode}.enabled") else None
    budget = -(-int(max(stated or entry.value * length, length)) // 64) * 64
    return translated({entry.key.replace(entry.name, "sequence_packing.train_mb_tokens"): budget})


def megatron(entry: Entry) -> Fate:
    families = "The Megatron worker trains Llama, Mistral, Qwen2, Qwen3 and dense Qwen3.5. Other models need DTensor."
    return Fate("carried", {entry.key: entry.value}, warning=families)


def tensor_size(entry: Entry) -> Fate:
    return (
        dropped("experts and tensors are not both split")
        if entry.beside("expert_parallel_size", 1) > 1
        else carry(entry)
    )


def sequence_parallel(entry: Entry) -> Fate:
    if entry.beside("tensor_model_parallel_size", 1) > 1 and entry.beside("expert_model_parallel_size", 1) > 1:
        return to(entry.key, lambda _: True)(entry)
    is_split = entry.beside("tensor_parallel_size", 1) > 1 and entry.beside("expert_parallel_size", 1) == 1
    return carry(entry) if is_split or entry.beside("tensor_model_parallel_size", 1) > 1 else dropped(SPEED)


def expert_size(entry: Entry) -> Fate:
    """Here tensor parallelism always splits the experts too, so fewer groups give each rank as much."""
    tensor = entry.beside("tensor_model_parallel_size", 1)
    further = max(1, tensor // entry.beside("expert_tensor_parallel_size", tensor))
    return to(entry.key, lambda size: size // gcd(size, further))(entry)


def for_experts(entry: Entry) -> Fate:
    """Megatron's balancing of experts, which recipes of dense models set too."""
    kind, weight = entry.beside("moe_router_load_balancing_type", "none"), entry.beside("moe_aux_loss_coeff")
    is_loss = entry.name != "moe_router_bias_update_rate"
    if not entry.value or (is_loss and (kind == "none" or weight == 0)):
        return dropped(OFF)
    if is_loss and weight and kind == "seq_aux_loss":
        return translated({"policy.megatron_cfg.moe_aux_loss_coeff": weight})
    if entry.beside("expert_model_parallel_size", 1) == 1 and _is_known_dense(entry.recipe.get("policy.model_name")):
        return dropped("only for a model with experts")
    neutral = "none" if entry.name == "moe_router_load_balancing_type" else 0
    return refused(
        "experts are balanced here only by moe_router_load_balancing_type=seq_aux_loss, with a weight. "
        f"If the model has no experts, set it to {neutral}"
    )


def _is_known_dense(model_name: str) -> bool:
    """Whether the model's config is on this machine, and says nothing of experts."""
    content = config_files(model_name).get(CONFIG)
    return content is not None and not re.search(rb"expert|moe", content)


def lora_targets(entry: Entry) -> Fate:
    if not entry.value or entry.beside("match_all_linear"):
        return dropped(AS_HERE)
    names = [name.removeprefix("*.") for name in ([entry.value] if isinstance(entry.value, str) else entry.value)]
    if any("*" in name for name in names):
        return refused("layers are chosen by the endings of their names, not by patterns")
    return translated({"policy.lora.target_modules": [own for n in names for own in _MEGATRON_LAYERS.get(n, [n])]})


def leave_one_out(entry: Entry) -> Fate:
    """There it also leaves a reward out of the deviation that it is divided by."""
    if entry.value != entry.recipe.get("grpo.adv_estimator.use_leave_one_out_baseline", entry.value):
        return refused("grpo.adv_estimator has another value")
    if not (entry.value and entry.beside("normalize_rewards", True)):
        return carry(entry)
    return translated({entry.key: True, "grpo.use_leave_one_out_std": True})


def estimator_leave_one_out(entry: Entry) -> Fate:
    if entry.recipe.get("grpo.use_leave_one_out_baseline") is None:
        return refused("set grpo.use_leave_one_out_baseline to the same value") if entry.value else dropped(OFF)
    return translated({}, "with grpo.use_leave_one_out_baseline")


def outside_top_k(entry: Entry) -> Fate:
    if entry.value:
        return refused("taking the teacher's probability outside its top k as zero is not offered")
    return translated({}, "the probability outside the top k is one more bucket here, and is not normalised away")


def batch_multiplier(entry: Entry) -> Fate:
    if not entry.beside("use_dynamic_sampling"):
        return only(1, lacking="sampling more prompts than a step trains on")(entry)
    batches = round(entry.beside("dynamic_sampling_max_gen_batches", 10) * entry.value)
    return translated({"grpo.dynamic_sampling_max_gen_batches": batches}, "as many prompts, a step's worth at a time")


def reward_scaling(entry: Entry) -> Fate:
    if not entry.value:
        return dropped(OFF)
    if (entry.beside("source_min", 0), entry.beside("source_max", 1)) != (0, 1):
        return refused("only a reward from 0 to 1 can be scaled")
    weight = entry.beside("target_max", 1) - entry.beside("target_min", 0)
    return translated({"env.reward_weights": [weight]}, "a shift changes no advantage")


def of_kl(entry: Entry) -> Fate:
    """A setting of the KL term that we have in one form only."""
    if not entry.beside("reference_policy_kl_penalty"):
        return dropped("the KL weight is 0")
    if entry.name == "kl_output_clamp_value":
        return carry(entry)
    return only("k3", 20, False, lacking="another estimate of the KL")(entry)


def on_policy(entry: Entry) -> Fate:
    loop = entry.recipe.sections["grpo"]
    rollouts = loop["num_prompts_per_step"] * loop["num_generations_per_prompt"]
    if entry.value and entry.recipe.get("policy.train_global_batch_size") != rollouts:
        return refused("the ratio is 1 only with one optimizer step for each step")
    return dropped(AS_HERE)


def bound(entry: Entry) -> Fate:
    is_used = entry.beside("use_importance_sampling_correction") and entry.beside("truncated_importance_sampling_ratio")
    return carry(entry) if is_used else dropped(OFF)


def math_reward(entry: Entry) -> Fate:
    if not entry.recipe.get("policy.generation"):
        return dropped("nothing is sampled")
    if entry.value != "math":
        return refused("only the math environment has a counterpart. Import with env_name=math, and set env.reward")
    return translated({"env.reward": "math"}, "our own grader")
