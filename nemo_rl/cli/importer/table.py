"""The table that says which rule translates each key of a recipe, and `apply_rule`, which looks a key up in it.

A key belongs to the first section of `TABLE` that contains it, so subsections are listed before their parents. Within
the section, the first line with a matching pattern applies. A key that matches no line is refused, unless
its value is null, false or empty.

The lines of `data.train` and `data.validation` also apply to each set of a list, and to the keys of `data.default`.
"""

import re
from dataclasses import replace
from fnmatch import fnmatchcase

from nemo_rl.cli.importer import advantage_rules, data_rules, image_rules, loop_rules, policy_rules
from nemo_rl.cli.importer.outcomes import (
    ALWAYS_DONE_HERE,
    SPEED_ONLY,
    Entry,
    Outcome,
    Rule,
    carry,
    drop,
    dropped,
    move_to,
    only,
    same_as,
    translated,
    unknown_key,
)
from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.cli.importer.sets import NAMED_PATHS

# Each line has shell-style patterns of keys, separated by spaces, and the rule for those keys.
type SectionRules = list[tuple[str, Rule]]

_LOGGING = drop("how results are logged and stored")
_SPEED = drop(SPEED_ONLY)
_ROUNDING = drop("rounding only")


def _read_with(key: str) -> Rule:
    """Make the rule for a key that is translated together with `key`, by that key's rule."""
    return lambda _: translated({}, f"with {key}")


def _works_differently(how: str) -> Rule:
    """Make the rule for a key about something that always works differently here.

    docs/reference/nemo-rl-differences.md lists these.
    """
    return lambda _: translated({}, how)


def _must_be_off(feature: str) -> Rule:
    """Make the rule for a key that turns on a feature that we lack."""
    return only(False, 0, [], {}, lacking=feature)


def _if_groups_are_compared(rule: Rule) -> Rule:
    """Make the rule for a key that says how the episodes of a group are compared, which REINFORCE++ does not read."""
    return advantage_rules.for_estimators("grpo", "gdpo", rule=rule)


def _lora_init_name(their_name: str) -> str:
    return their_name.replace("kaiming", "uniform")


_LOOP: SectionRules = [
    ("max_num_steps max_num_epochs", loop_rules.run_length),
    ("val_period", loop_rules.val_period),
    ("max_val_samples val_batches", loop_rules.val_size),
    ("max_rollout_turns", only(1, lacking="a turn after the first, without tools or an environment of ours,")),
    ("seed val_at_start val_at_end num_prompts_per_step num_generations_per_prompt", carry),
    ("val_*batch_size", _SPEED),
    ("val_start_at", only(-1, 0, lacking="a delay of validation")),
    ("val_num_generations_per_prompt", loop_rules.val_generations),
]
_LORA: SectionRules = [
    ("enabled dim alpha", move_to("lora.{}")),
    ("lora_A_init lora_A_init_method", move_to("lora.lora_A_init", _lora_init_name)),
    ("target_modules", policy_rules.lora_targets),
    ("match_all_linear", _read_with("target_modules")),
    ("exclude_modules", _must_be_off("excluding layers (list the others in target_modules)")),
    ("dropout", _must_be_off("dropout, which would make the gradient depend on the layout,")),
    ("lora_B_init_method", only("zero", lacking="an adapter that starts with an effect")),
    ("dropout_position use_triton a2a_experimental lora_dtype", _SPEED),
]
_DATASET: SectionRules = [
    (" ".join(data_rules.SOURCE_KEYS), data_rules.source),
    ("split_validation_size", data_rules.validation_split),
    ("chosen_key rejected_key system_key", data_rules.column),
    ("prompt_file", data_rules.prompt_file),
    ("system_prompt_file", data_rules.system_prompt_file),
    ("max_input_seq_length", data_rules.input_length_of_set),
    ("env_name", data_rules.environment),
    ("processor", image_rules.processor),
    ("tool_key", only("tools", lacking="another name for the column of tools")),
    ("extract_answer", _read_with("its data set")),
    ("seed", _works_differently("which rows are held out follows from the data alone")),
]
_POLICY_GRADIENT: SectionRules = [
    *_LOOP,
    ("overlong_filtering use_dynamic_sampling dynamic_sampling_max_gen_batches", carry),
    ("batch_multiplier", loop_rules.batch_multiplier),
    (
        "reward_shaping.enabled reward_shaping.overlong_* reward_shaping.max_response_length",
        advantage_rules.reward_shaping,
    ),
    ("skip_reference_policy_logprobs_calculation calculate_advantages_on_gpu", _SPEED),
    ("deduplicate_multimodal_data debug_payload_metrics", _SPEED),
]
_ASYNC: SectionRules = [
    ("enabled max_trajectory_age_steps *_weight_updates", carry),
    ("max_generation_failures", _works_differently("cluster.max_restarts decides about lost workers")),
]
TABLE: dict[str, SectionRules] = {
    "grpo.async_grpo": _ASYNC,
    "grpo.adv_estimator": [
        ("name", advantage_rules.estimator_name),
        ("normalize_rewards", _if_groups_are_compared(same_as("grpo.normalize_rewards", "a value apart from grpo's"))),
        ("use_leave_one_out_baseline", _if_groups_are_compared(advantage_rules.estimator_leave_one_out)),
        ("minus_baseline", advantage_rules.for_estimators(advantage_rules.REINFORCE, rule=carry)),
        ("reward_weights", advantage_rules.for_estimators("gdpo", rule=advantage_rules.gdpo_weights)),
    ],
    "grpo": [
        *_POLICY_GRADIENT,
        ("normalize_rewards", _if_groups_are_compared(carry)),
        ("use_leave_one_out_baseline", _if_groups_are_compared(advantage_rules.leave_one_out)),
        ("reward_scaling.*", advantage_rules.group_reward_scaling),
    ],
    "ppo.async_ppo": [
        *_ASYNC,
        ("warmup_generation_lead_steps", _SPEED),
        ("drop_incomplete_targets_on_restore", _must_be_off("skipping the prompts that were under way at a save")),
    ],
    "ppo.adv_estimator": [
        ("name", only("gae", lacking="PPO without a critic (GRPO's estimator reinforce_plus_plus is)")),
        ("gae_lambda gae_gamma normalize_advantages", carry),
        ("gae_lambda_value gae_lambda_policy", advantage_rules.decoupled_lambda),
        ("length_adaptive_alpha", _must_be_off("a lambda that depends on the length")),
    ],
    "ppo": [
        *_POLICY_GRADIENT,
        (
            "ppo_epochs policy_training_start_step reward_scaling.enabled reward_scaling.*_min reward_scaling.*_max",
            carry,
        ),
        ("critic_ppo_epochs", loop_rules.critic_epochs),
        ("warm_start_value_checkpoint", _must_be_off("reading NeMo RL's checkpoints (set value.model_name instead)")),
    ],
    "value_loss_fn": [("scale", carry), ("cliprange", loop_rules.value_clip)],
    "value": [  # its other keys have the rules of the policy's
        ("model_name train_global_batch_size", policy_rules.inherited_by_critic),
        ("max_total_sequence_length", drop("the policy's limit applies to the critic too")),
        ("tokenizer.* generation.*", drop("the critic reads the tokens that the policy has sampled")),
        ("reward_model_cfg.enabled", drop(ALWAYS_DONE_HERE)),
        ("reward_model_cfg.reward_model_type", only("regression", lacking="this kind of value head")),
    ],
    "sft": [*_LOOP, ("only_unmask_final", carry)],
    "dpo": [*_LOOP, ("reference_policy_kl_penalty *_loss_weight *_average_log_probs", carry)],
    "rm": _LOOP,
    "distillation": [*_LOOP, ("topk_logits_k", carry)],
    "loss_fn": [
        ("reference_policy_kl_penalty ratio_clip_* use_cispo token_level_loss kl_type", carry),
        ("use_importance_sampling_correction sequence_level_importance_ratios", carry),
        ("truncated_importance_sampling_*", loop_rules.truncated_importance_sampling),
        ("reference_policy_kl_type kl_*_clamp_value use_on_policy_kl_approximation", advantage_rules.kl_setting),
        ("use_kl_in_reward", advantage_rules.kl_in_reward),
        ("force_on_policy_ratio", loop_rules.on_policy_ratio),
        ("positive_example_nll_weight", _must_be_off("a likelihood term")),
        ("zero_outside_topk", loop_rules.zero_outside_top_k),
        ("mixed_kl_weight", loop_rules.mixed_kl_weight),
    ],
    "policy.dtensor_cfg.lora_cfg": _LORA,
    "policy.megatron_cfg.peft": _LORA,
    "policy.dtensor_cfg": [
        ("context_parallel_size expert_parallel_size activation_checkpointing cpu_offload", carry),
        ("tensor_parallel_size", policy_rules.tensor_parallel_size),
        ("sequence_parallel", policy_rules.sequence_parallel),
        ("automodel_kwargs.freeze_config.freeze_vision_tower", image_rules.frozen_tower),
        ("automodel_kwargs.freeze_config.*_tower", drop("no data reaches this tower")),
        ("automodel_kwargs.freeze_config.* automodel_kwargs.*fake_balanced_gate", unknown_key),
        ("enabled _v2 env_vars* custom_parallel_plan dp_replicate_size clear_cache_every_n_steps", _SPEED),
        ("automodel_kwargs.backend.* *.force_hf *.attn_implementation *.use_liger_kernel *.trust_remote_code", _SPEED),
        ("moe_parallelizer.* defer_fsdp_grad_sync", _SPEED),
    ],
    "policy.megatron_cfg.optimizer": [
        ("optimizer", policy_rules.megatron_optimizer),
        ("lr weight_decay", move_to("optimizer.kwargs.{}")),
        ("clip_grad", move_to("max_grad_norm", lambda norm: norm or None)),
        ("adam_* sgd_momentum", _read_with("its optimizer")),
        ("min_lr", _read_with("lr_decay_style")),
        ("bf16 fp16 *_dtype use_precision_aware_optimizer", _ROUNDING),
        ("optimizer_cpu_offload", move_to("megatron_cfg.optimizer_cpu_offload")),
        ("use_distributed_optimizer *offload* overlap_*", _SPEED),
    ],
    "policy.megatron_cfg.scheduler": [
        ("lr_decay_style", policy_rules.megatron_schedule),
        ("lr_decay_iters lr_warmup_iters lr_warmup_init", _read_with("lr_decay_style")),
        ("weight_decay_incr_style", only("constant", lacking="a schedule of weight decay")),
        ("end_weight_decay", move_to("optimizer.kwargs.weight_decay")),
        ("start_weight_decay", policy_rules.start_weight_decay),
    ],
    "policy.megatron_cfg": [
        ("enabled", policy_rules.megatron_enabled),
        ("tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size", carry),
        ("activation_checkpointing freeze_moe_router", carry),
        ("virtual_pipeline_model_parallel_size num_layers_in_*_pipeline_stage", carry),
        ("expert_model_parallel_size expert_tensor_parallel_size overlap_p2p_comm", carry),
        ("distributed_data_parallel_config.overlap_grad_reduce", move_to("megatron_cfg.overlap_grad_reduce")),
        ("distributed_data_parallel_config.overlap_param_gather", move_to("megatron_cfg.overlap_param_gather")),
        ("sequence_parallel", policy_rules.sequence_parallel),
        ("*freeze_vision_model *freeze_vision_projection", image_rules.frozen_tower_on_megatron),
        ("fp8_cfg.enabled", move_to("fp8")),
        (
            "moe_router_load_balancing_type moe_router_bias_update_rate moe_aux_loss_coeff",
            policy_rules.expert_balancing,
        ),
        ("mtp_num_layers mtp_loss_scaling_factor", _must_be_off("multi-token prediction")),
        ("model_overrides.*", only(lacking="changing the model's config (edit a copy of the model)")),
        ("fp8_cfg.* *_dtype defer_fp32_logits", _ROUNDING),
        ("*fusion* *fused* *overlap* *offload* cuda_graph_* recompute_* env_vars* converter_type", _SPEED),
        ("checkpoint.async_* checkpoint.ckpt_* checkpoint.fully_parallel_*", _SPEED),
        ("distributed_data_parallel_config.* empty_unused_memory_level force_reconvert_from_hf use_gloo_*", _SPEED),
        ("*pipeline_model_parallel_* attention_backend mtp_*", _SPEED),
        ("moe_*dispatcher* moe_enable_deepep moe_hybridep_* moe_grouped_gemm moe_per_layer_logging", _SPEED),
    ],
    "policy.generation.vllm_cfg": [
        ("tensor_parallel_size gpu_memory_utilization enforce_eager", carry),
        ("max_model_len", policy_rules.engine_length),
        ("precision", same_as("policy.precision", "a generator in another precision than the policy")),
        ("kv_cache_dtype", policy_rules.kv_cache_dtype),
        ("logprobs_mode", only("processed_logprobs", lacking="another kind of logprobs")),
        ("*_parallel* async_engine enable_prefix_caching env_vars* use_deep_gemm reset_encoder_cache_*", _SPEED),
        ("num_*_layers_in_bf16 pow2_* quantization_ignored_*", drop("only for a generator in FP8")),
        ("*metrics_logger* use_tqdm *http_* zmq_* skip_tokenizer_init load_format", _SPEED),
    ],
    "policy.generation": [
        ("temperature top_p stop_strings stop_token_ids colocated.enabled", carry),
        ("top_k", move_to("generation.top_k", lambda count: count if count and count > 0 else None)),
        ("max_new_tokens", policy_rules.max_new_tokens),
        ("backend", move_to("generation.backend", lambda _: "vllm")),
        ("colocated.resources.*", policy_rules.generator_resources),
        ("vllm_kwargs.speculative_config.* vllm_kwargs.compilation_config.* vllm_kwargs.*parallel*", _SPEED),
        ("vllm_kwargs.mm_processor_cache_*", _SPEED),
        ("vllm_kwargs.limit_mm_per_prompt*", _works_differently("a prompt may have as many images as fit its length")),
        ("vllm_kwargs.mm_processor_kwargs*", _must_be_off("another processor for the generator than for the policy")),
        ("vllm_kwargs.*", carry),
        ("val_temperature val_top_p val_top_k", loop_rules.val_sampling),
        ("mcore_generation_config.* sglang_* trtllm_*", drop("for another engine than vLLM")),
        ("port_range_* refit_* real_quant_export_cpu_offload use_async_rollouts", _SPEED),
    ],
    "policy": [
        ("model_name precision max_total_sequence_length train_global_batch_size router_replay.enabled", carry),
        ("tokenizer.chat_template_kwargs.*", carry),
        ("is_vlm tokenizer.is_tokenizer_processor", drop("the model's config tells whether it takes images")),
        ("tokenizer.name", policy_rules.tokenizer_name),
        ("tokenizer.chat_template", data_rules.chat_template),
        ("max_grad_norm", move_to("max_grad_norm", lambda norm: norm or None)),
        ("train_micro_batch_size", policy_rules.micro_batch_size),
        ("optimizer.name", policy_rules.torch_optimizer),
        ("optimizer.kwargs.*_dtype optimizer.kwargs.master_weights optimizer.kwargs.store_param_*", _ROUNDING),
        ("optimizer.kwargs.foreach optimizer.kwargs.fused", _SPEED),
        ("optimizer.kwargs.*", carry),
        ("scheduler scheduler.name", policy_rules.torch_schedule),
        ("scheduler.kwargs*", _read_with("scheduler.name")),
        ("hf_config_overrides.*router_aux_loss_coef", _must_be_off("transformers' own auxiliary loss")),
        ("hf_config_overrides.*", only(lacking="changing the model's config (edit a copy of the model)")),
        ("draft.*", _must_be_off("training a draft model")),
        ("reward_model_cfg.enabled", policy_rules.reward_model_head),
        ("reward_model_cfg.reward_model_type", only("bradley_terry", lacking="this kind of reward model")),
        ("sequence_packing.* dynamic_batching.* *_batch_size logprob_chunk_size make_sequence_length_*", _SPEED),
        ("offload_* refit_* tokenizer.use_fastokens activation_checkpointing_enabled", _SPEED),
    ],
    "data.validation": [
        ("repeat", loop_rules.val_repeat),
        ("max_samples", loop_rules.val_size),
        *_DATASET,
    ],
    "data.train": [
        ("repeat", only(1, lacking="repeating a training set (give the imported sets weights)")),
        *_DATASET,
    ],
    "data": [
        ("shuffle", carry),
        ("max_input_seq_length", policy_rules.input_length),
        ("add_bos add_eos", data_rules.special_token),
        (
            "add_generation_prompt",
            _works_differently("an answer's targets begin after the template's opening of the turn"),
        ),
        ("train validation", data_rules.set_without_keys),
        ("val_data_paths.*", data_rules.named_validation_path),
        ("use_multiple_dataloader num_prompts_per_dataloader custom_dataloader", data_rules.multiple_dataloaders),
        ("num_workers", _SPEED),
    ],
    "env": [
        ("*.num_workers", _SPEED),
        ("*.reward_functions", image_rules.reward_functions),
        ("math.math_verify_impl", _works_differently("our own grader reads the answers")),
    ],
    "checkpointing": [
        ("enabled checkpoint_dir keep_top_k save_period", carry),
        ("metric_name higher_is_better", loop_rules.checkpoint_ranking),
        ("checkpoint_must_save_by", loop_rules.save_deadline),
        ("ft_keep_latest_k", loop_rules.keep_latest),
        ("ft_save_period", loop_rules.recovery_period),
        ("model_save_format save_consolidated save_optimizer is_async", _LOGGING),
    ],
    "logger": [
        ("wandb_enabled tensorboard_enabled wandb.project wandb.name wandb.entity wandb.group wandb.tags", carry),
        ("*", _LOGGING),
    ],
    "cluster": [("num_nodes gpus_per_node", carry), ("*", _SPEED)],
    "data_plane": [("*", _SPEED)],
    "async_rl": [("*", _must_be_off("this scheduler of rollouts (grpo.async_grpo is)"))],
}

# A key within a set, such as data.train.0.split or data.train.split. The group `set` is the set's section.
_KEY_OF_SET = re.compile(r"(?P<set>(?P<list>data\.(?:train|validation))(?:\.\d+)?)(?P<rest>\..+)?")
# These keys have an effect even in a section with `enabled: false`.
_READ_WHEN_OFF = "policy.generation.colocated.* checkpointing.enabled"
# These sections are off if they have no `enabled`. All others are on.
_OFF_BY_DEFAULT = "*.megatron_cfg *.lora_cfg *.peft *.reward_scaling"
# The DTensor worker reads these keys of a model. The Megatron worker has others for the same purpose.
_DTENSOR_ONLY = ("optimizer", "scheduler", "dtensor_cfg", "max_grad_norm")
# A recipe's teacher has all the keys of a policy, but only the following are imported.
_TEACHER_KEYS = (
    "model_name precision train_micro_batch_size hf_config_overrides.* megatron_cfg.enabled "
    "*_cfg.sequence_parallel dtensor_cfg.*_parallel_size dtensor_cfg.cpu_offload megatron_cfg.*_parallel_size"
)
# These keys say how a model trains or samples, so for a teacher they are dropped whatever their values.
_TRAINING_KEYS = "generation.* *optimizer* *scheduler* *.lora_cfg.* *.peft.* *.moe_* *.mtp_* draft.* tokenizer.*"


def apply_rule(entry: Entry) -> Outcome:
    """Decide what becomes of one key of a recipe."""
    if _is_in_disabled_section(entry) and not _matches(entry.key, _READ_WHEN_OFF):
        return dropped("in a section that is off")
    top_section, _, key_within = entry.key.partition(".")
    if entry.recipe.get(f"{top_section}.megatron_cfg.enabled") and key_within.partition(".")[0] in _DTENSOR_ONLY:
        return dropped("for the other worker")
    if top_section == "teacher":
        return _apply_rule_to_teacher(entry)
    if top_section == "value":
        return _apply_rule_to_critic(entry)
    if entry.key.startswith("data.default."):
        return _apply_rule_to_default(entry)
    if match := _KEY_OF_SET.fullmatch(entry.key):
        return _apply_rule_to_set(entry, match)
    return _rule_for(entry.key)(entry)


def _apply_rule_to_set(entry: Entry, key: re.Match[str]) -> Outcome:
    """A key of a set gets the same rule, whether the set stands alone or in a list."""
    sets = entry.recipe.sets
    rule = _rule_for(key["list"] + (key["rest"] or ""))
    if key["set"] in sets.by_section or not key["rest"]:
        return rule(entry)
    if key["list"] == "data.validation" and any(dataset.label for dataset in sets.members):
        return dropped(f"{NAMED_PATHS} is read in its place")
    if rule is unknown_key or key["set"] != key["list"]:
        return unknown_key(entry)
    return dropped("in a section that names no data")


def _apply_rule_to_default(entry: Entry) -> Outcome:
    """A key of `data.default` is translated for each set that takes it, and the outcomes are joined."""
    key = entry.key.removeprefix("data.default.")
    outcomes = [
        _rule_for(f"{dataset.our_list}.{key}")(replace(entry, key=f"{dataset.section}.{key}"))
        for dataset in entry.recipe.sets.members
        if key.partition(".")[0] in dataset.inherited
    ]
    if refusal := next((outcome for outcome in outcomes if outcome.kind == "refused"), None):
        return refusal
    effective = [outcome for outcome in outcomes if outcome.kind != "dropped"]
    if not effective:
        return outcomes[0] if outcomes else dropped("a default that no data set takes")
    return Outcome(
        "translated",
        values={our_key: value for outcome in effective for our_key, value in outcome.values.items()},
        why="; ".join(dict.fromkeys(outcome.why for outcome in effective if outcome.why)),
        warning=" ".join(dict.fromkeys(outcome.warning for outcome in effective if outcome.warning)),
    )


def _apply_rule_to_teacher(entry: Entry) -> Outcome:
    """A teacher's key gets the rule of the policy's key of the same name."""
    key = entry.key.removeprefix("teacher.")
    if not _matches(key, _TRAINING_KEYS):
        outcome = _rule_for(f"policy.{key}")(entry)
        if outcome.kind == "refused" or _matches(key, _TEACHER_KEYS):
            return outcome
    return dropped("for training, sampling, speed or rounding, and not for a teacher")


def _apply_rule_to_critic(entry: Entry) -> Outcome:
    """A critic's key gets the rule of the policy's key of the same name, unless the table has one for `value`."""
    if entry.recipe.algorithm != "ppo":
        return unknown_key(entry)
    rule = _rule_for(entry.key)
    if rule is unknown_key:
        rule = _rule_for(f"policy.{entry.key.removeprefix('value.')}")
    return rule(entry)


def _is_in_disabled_section(entry: Entry) -> bool:
    parts = entry.key.split(".")
    enclosing_sections = [".".join(parts[:count]) for count in range(1, len(parts))]
    return not all(_is_enabled(entry.recipe, section) for section in enclosing_sections)


def _is_enabled(recipe: Recipe, section: str) -> bool:
    return bool(recipe.get(f"{section}.enabled", default=not _matches(section, _OFF_BY_DEFAULT)))


def _rule_for(key: str) -> Rule:
    section = next((section for section in TABLE if key.startswith(f"{section}.")), "")
    for patterns, rule in TABLE.get(section, []):
        if _matches(key.removeprefix(f"{section}."), patterns):
            return rule
    return unknown_key


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())
