"""The table of what becomes of each key. The first line with a pattern that matches decides."""

from fnmatch import fnmatchcase

from nemo_rl.cli.importer import checkpoints, datasets, optimizer, special
from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.cli.importer.verdicts import (
    AS_HERE,
    OFF,
    SPEED,
    Entry,
    Fate,
    KeyRule,
    carry,
    drop,
    dropped,
    only,
    same_as,
    to,
    translated,
    unknown,
)

_LOGGING = drop("how results are logged and stored")
_SPEED, _ROUNDING = drop(SPEED), drop("rounding only")


def _part_of(key: str) -> KeyRule:
    return lambda _: translated({}, f"with {key}")


def _differs(how: str) -> KeyRule:
    """For a key of what always works in another way here. docs/migrating.md lists these."""
    return lambda _: translated({}, how)


def _lacks(what: str) -> KeyRule:
    return only(False, 0, [], {}, lacking=what)


# The keys of a section, as patterns that spaces separate, and their rule.
type Lines = list[tuple[str, KeyRule]]

_LOOP: Lines = [
    ("max_num_steps max_num_epochs", special.limit),
    ("val_period", checkpoints.val_period),
    ("max_val_samples val_batches", checkpoints.val_size),
    ("max_rollout_turns", only(1, lacking="a turn after the first, without tools or an environment of ours,")),
    ("seed val_at_start val_at_end num_prompts_per_step num_generations_per_prompt", carry),
    ("val_*batch_size", _SPEED),
    ("val_start_at", only(-1, 0, lacking="a delay of validation")),
    ("val_num_generations_per_prompt", only(1, lacking="validating on several samples (nemo-rl eval does)")),
]
_LORA: Lines = [
    ("enabled dim alpha", to("policy.lora.{}")),
    ("lora_A_init lora_A_init_method", to("policy.lora.lora_A_init", lambda way: way.replace("kaiming", "uniform"))),
    ("target_modules", special.lora_targets),
    ("match_all_linear", _part_of("target_modules")),
    ("exclude_modules", _lacks("excluding layers (list the others in target_modules)")),
    ("dropout", _lacks("dropout, which would make the gradient depend on the layout,")),
    ("lora_B_init_method", only("zero", lacking="an adapter that starts with an effect")),
    ("dropout_position use_triton a2a_experimental lora_dtype", _SPEED),
]
_SOURCE: Lines = [
    (" ".join(datasets.SOURCE_KEYS), datasets.source),
    ("split_validation_size", datasets.held_out),
    ("chosen_key rejected_key system_key", datasets.column),
    ("prompt_file", datasets.prompt_file),
    ("system_prompt_file", datasets.system_prompt_file),
    ("env_name", special.math_reward),
    ("processor", only("math_hf_data_processor", "sft_processor", lacking="this processor")),
    ("tool_key", only("tools", lacking="another name for the column of tools")),
    ("extract_answer", _part_of("its data set")),
    ("seed", _differs("which rows are held out follows from the data alone")),
]
TABLE: dict[str, Lines] = {
    "grpo": [
        *_LOOP,
        ("normalize_rewards overlong_filtering use_dynamic_sampling dynamic_sampling_max_gen_batches", carry),
        ("reward_shaping.enabled reward_shaping.overlong_*", carry),
        ("async_grpo.enabled async_grpo.max_trajectory_age_steps async_grpo.*_weight_updates", carry),
        ("use_leave_one_out_baseline", special.leave_one_out),
        ("batch_multiplier", special.batch_multiplier),
        ("reward_shaping.max_response_length", same_as("policy.generation.max_new_tokens", "shaping at another limit")),
        ("reward_scaling.enabled", special.reward_scaling),
        ("reward_scaling.*", _part_of("grpo.reward_scaling.enabled")),
        ("adv_estimator.name", only("grpo", lacking="this estimator")),
        ("adv_estimator.normalize_rewards", same_as("grpo.normalize_rewards", "a value apart from grpo's")),
        ("adv_estimator.use_leave_one_out_baseline", special.estimator_leave_one_out),
        ("adv_estimator.minus_baseline", drop("for another estimator")),
        ("async_grpo.max_generation_failures", _differs("cluster.max_restarts decides about lost workers")),
        ("skip_reference_policy_logprobs_calculation calculate_advantages_on_gpu", _SPEED),
    ],
    "sft": [*_LOOP, ("only_unmask_final", carry)],
    "dpo": [*_LOOP, ("reference_policy_kl_penalty *_loss_weight *_average_log_probs", carry)],
    "rm": _LOOP,
    "distillation": [*_LOOP, ("topk_logits_k", carry)],
    "loss_fn": [
        ("reference_policy_kl_penalty ratio_clip_* use_cispo token_level_loss kl_type", carry),
        ("use_importance_sampling_correction sequence_level_importance_ratios", carry),
        ("truncated_importance_sampling_*", special.bound),
        ("reference_policy_kl_type kl_*_clamp_value use_on_policy_kl_approximation", special.of_kl),
        ("force_on_policy_ratio", special.on_policy),
        ("positive_example_nll_weight", _lacks("a likelihood term")),
        ("zero_outside_topk", special.outside_top_k),
        ("mixed_kl_weight", lambda entry: carry(entry) if entry.beside("kl_type") == "mixed" else dropped(OFF)),
    ],
    "policy.dtensor_cfg.lora_cfg": _LORA,
    "policy.megatron_cfg.peft": _LORA,
    "policy.dtensor_cfg": [
        ("context_parallel_size expert_parallel_size activation_checkpointing cpu_offload", carry),
        ("tensor_parallel_size", special.tensor_size),
        ("sequence_parallel", special.sequence_parallel),
        ("automodel_kwargs.freeze_config.*_tower", drop("text never reaches a tower")),
        ("automodel_kwargs.freeze_config.* automodel_kwargs.*fake_balanced_gate", unknown),
        ("enabled _v2 env_vars* custom_parallel_plan dp_replicate_size clear_cache_every_n_steps", _SPEED),
        ("automodel_kwargs.backend.* *.force_hf *.attn_implementation *.use_liger_kernel *.trust_remote_code", _SPEED),
        ("moe_parallelizer.* defer_fsdp_grad_sync", _SPEED),
    ],
    "policy.megatron_cfg.optimizer": [
        ("optimizer", optimizer.megatron_optimizer),
        ("lr weight_decay", to("policy.optimizer.kwargs.{}")),
        ("clip_grad", to("policy.max_grad_norm", lambda norm: norm or None)),
        ("adam_* sgd_momentum", _part_of("its optimizer")),
        ("min_lr", _part_of("lr_decay_style")),
        ("bf16 fp16 *_dtype use_precision_aware_optimizer", _ROUNDING),
        ("use_distributed_optimizer *offload* overlap_*", _SPEED),
    ],
    "policy.megatron_cfg.scheduler": [
        ("lr_decay_style", optimizer.megatron_schedule),
        ("lr_decay_iters lr_warmup_iters lr_warmup_init", _part_of("lr_decay_style")),
        ("weight_decay_incr_style", only("constant", lacking="a schedule of weight decay")),
        ("end_weight_decay", to("policy.optimizer.kwargs.weight_decay")),
        ("start_weight_decay", same_as("policy.megatron_cfg.scheduler.end_weight_decay", "a schedule of weight decay")),
    ],
    "policy.megatron_cfg": [
        ("enabled", special.megatron),
        ("tensor_model_parallel_size pipeline_model_parallel_size context_parallel_size", carry),
        ("activation_checkpointing freeze_moe_router", carry),
        ("virtual_pipeline_model_parallel_size num_layers_in_*_pipeline_stage", carry),
        ("expert_model_parallel_size", special.expert_size),
        ("sequence_parallel", special.sequence_parallel),
        ("fp8_cfg.enabled", to("policy.fp8")),
        ("moe_router_load_balancing_type moe_router_bias_update_rate moe_aux_loss_coeff", special.for_experts),
        ("mtp_num_layers mtp_loss_scaling_factor", _lacks("multi-token prediction")),
        ("model_overrides.*", only(lacking="changing the model's config (edit a copy of the model)")),
        ("fp8_cfg.* *_dtype defer_fp32_logits", _ROUNDING),
        ("*fusion* *fused* *overlap* *offload* cuda_graph_* recompute_* env_vars* converter_type", _SPEED),
        ("checkpoint.async_* checkpoint.ckpt_* checkpoint.fully_parallel_*", _SPEED),
        ("distributed_data_parallel_config.* empty_unused_memory_level force_reconvert_from_hf use_gloo_*", _SPEED),
        ("expert_tensor_parallel_size *pipeline_model_parallel_* attention_backend mtp_*", _SPEED),
        ("moe_*dispatcher* moe_enable_deepep moe_hybridep_* moe_grouped_gemm moe_per_layer_logging", _SPEED),
    ],
    "policy.generation.vllm_cfg": [
        ("tensor_parallel_size gpu_memory_utilization enforce_eager", carry),
        ("max_model_len", special.engine_length),
        ("precision", same_as("policy.precision", "a generator in another precision than the policy")),
        ("kv_cache_dtype", lambda entry: dropped(AS_HERE) if entry.value == "auto" else _as_vllm_argument(entry)),
        ("logprobs_mode", only("processed_logprobs", lacking="another kind of logprobs")),
        ("*_parallel* async_engine enable_prefix_caching env_vars* use_deep_gemm reset_encoder_cache_*", _SPEED),
        ("num_*_layers_in_bf16 pow2_* quantization_ignored_*", drop("only for a generator in FP8")),
        ("*metrics_logger* use_tqdm *http_* zmq_* skip_tokenizer_init load_format", _SPEED),
    ],
    "policy.generation": [
        ("temperature top_p stop_strings stop_token_ids colocated.enabled", carry),
        ("top_k", to("policy.generation.top_k", lambda count: count if count and count > 0 else None)),
        ("max_new_tokens", special.max_new_tokens),
        ("backend", to("policy.generation.backend", lambda _: "vllm")),
        ("colocated.resources.*", lambda e: dropped(OFF) if e.recipe.get(_COLOCATED, True) else carry(e)),
        ("vllm_kwargs.speculative_config.* vllm_kwargs.compilation_config.* vllm_kwargs.*parallel*", _SPEED),
        ("vllm_kwargs.*", carry),
        ("val_temperature val_top_p val_top_k", checkpoints.val_sampling),
        ("mcore_generation_config.* sglang_* trtllm_*", drop("for another engine than vLLM")),
        ("port_range_* refit_* real_quant_export_cpu_offload use_async_rollouts", _SPEED),
    ],
    "policy": [
        ("model_name precision max_total_sequence_length train_global_batch_size router_replay.enabled", carry),
        ("tokenizer.chat_template_kwargs.*", carry),
        ("tokenizer.name", lambda e: dropped(AS_HERE) if e.value == e.recipe.get("policy.model_name") else carry(e)),
        ("tokenizer.chat_template", datasets.chat_template),
        ("max_grad_norm", to("policy.max_grad_norm", lambda norm: norm or None)),
        ("train_micro_batch_size", special.micro_batch),
        ("optimizer.name", optimizer.name),
        ("optimizer.kwargs.*_dtype optimizer.kwargs.master_weights optimizer.kwargs.store_param_*", _ROUNDING),
        ("optimizer.kwargs.foreach optimizer.kwargs.fused", _SPEED),
        ("optimizer.kwargs.*", carry),
        ("scheduler", optimizer.torch_schedule),
        (
            "scheduler.name",
            lambda e: optimizer.torch_schedule(Entry(e.key, e.recipe.get("policy.scheduler"), e.recipe)),
        ),
        ("scheduler.kwargs*", _part_of("policy.scheduler.name")),
        ("hf_config_overrides.*router_aux_loss_coef", _lacks("transformers' own auxiliary loss")),
        ("hf_config_overrides.*", only(lacking="changing the model's config (edit a copy of the model)")),
        ("draft.*", _lacks("training a draft model")),
        ("reward_model_cfg.enabled", lambda entry: only(entry.recipe.algorithm == "rm", lacking="this head")(entry)),
        ("reward_model_cfg.reward_model_type", only("bradley_terry", lacking="this kind of reward model")),
        ("sequence_packing.* dynamic_batching.* *_batch_size logprob_chunk_size make_sequence_length_*", _SPEED),
        ("offload_* refit_* tokenizer.use_fastokens activation_checkpointing_enabled", _SPEED),
    ],
    "data.validation": [
        ("repeat", _differs("validation is greedy here, so each row is scored once")),
        ("max_samples", checkpoints.val_size),
        *_SOURCE,
    ],
    "data.train": _SOURCE,
    "data.default": _SOURCE,
    "data": [
        ("shuffle", carry),
        ("max_input_seq_length", special.input_length),
        ("add_bos add_eos", datasets.special_token),
        ("add_generation_prompt", _differs("an answer's targets begin after the template's opening of the turn")),
        ("train validation", _lacks("a list of data sets (join them into one folder of files)")),
        ("num_workers", _SPEED),
    ],
    "env": [("*.num_workers", _SPEED), ("math.math_verify_impl", _differs("our own grader reads the answers"))],
    "checkpointing": [
        ("enabled checkpoint_dir keep_top_k save_period", carry),
        ("metric_name higher_is_better", checkpoints.ranking),
        ("checkpoint_must_save_by", checkpoints.deadline),
        ("ft_keep_latest_k", checkpoints.keep_latest),
        ("ft_save_period", checkpoints.recovery_period),
        ("model_save_format save_consolidated save_optimizer is_async", _LOGGING),
    ],
    "logger": [
        ("wandb_enabled tensorboard_enabled wandb.project wandb.name wandb.entity wandb.group wandb.tags", carry),
        ("*", _LOGGING),
    ],
    "cluster": [("num_nodes gpus_per_node", carry), ("*", _SPEED)],
    "data_plane": [("*", _SPEED)],
    "async_rl": [("*", _lacks("this scheduler of rollouts (grpo.async_grpo is)"))],
}
_COLOCATED = "policy.generation.colocated.enabled"
# These count even beside `enabled: false`.
_READ_WHEN_OFF = "policy.generation.colocated.* checkpointing.enabled"
# These are off unless they say otherwise.
_OFF_BY_DEFAULT = "*.megatron_cfg *.lora_cfg *.peft"
# The policy's keys that a teacher has too, and those that say how a model trains or samples.
_OF_TEACHER = (
    "model_name precision train_micro_batch_size hf_config_overrides.* megatron_cfg.enabled "
    "*_cfg.sequence_parallel dtensor_cfg.*_parallel_size dtensor_cfg.cpu_offload megatron_cfg.*_parallel_size"
)
_OF_TRAINING = "generation.* *optimizer* *scheduler* *.lora_cfg.* *.peft.* *.moe_* *.mtp_* draft.* tokenizer.*"


def fate(entry: Entry) -> Fate:
    recipe, parts = entry.recipe, entry.key.split(".")
    sections = [".".join(parts[:count]) for count in range(1, len(parts))]
    if any(_is_off(recipe, section) for section in sections) and not _matches(entry.key, _READ_WHEN_OFF):
        return dropped("in a section that is off")
    on_megatron = recipe.get(f"{parts[0]}.megatron_cfg.enabled")
    if on_megatron and parts[1:2] in (["optimizer"], ["scheduler"], ["dtensor_cfg"], ["max_grad_norm"]):
        return dropped("for the other worker")
    if parts[0] != "teacher":
        return _rule(entry.key)(entry)
    key = entry.key.removeprefix("teacher.")
    as_policy = None if _matches(key, _OF_TRAINING) else _rule(f"policy.{key}")(entry)
    if as_policy and (as_policy.kind == "refused" or _matches(key, _OF_TEACHER)):
        return as_policy
    return dropped("for training, sampling, speed or rounding, and not for a teacher")


def _is_off(recipe: Recipe, section: str) -> bool:
    return not recipe.get(f"{section}.enabled", not _matches(section, _OFF_BY_DEFAULT))


def _rule(key: str) -> KeyRule:
    """Only the first section that holds the key is searched."""
    section = next((own for own in TABLE if key.startswith(f"{own}.")), "")
    found = (rule for patterns, rule in TABLE.get(section, []) if _matches(key.removeprefix(f"{section}."), patterns))
    return next(found, unknown)


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def _as_vllm_argument(entry: Entry) -> Fate:
    return translated({f"policy.generation.vllm_kwargs.{entry.name}": entry.value})
