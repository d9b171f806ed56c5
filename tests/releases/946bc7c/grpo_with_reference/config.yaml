policy:
  model_name: model
  tokenizer:
    name: null
    chat_template: null
    chat_template_kwargs: {}
  precision: auto
  fp8: false
  compile: false
  fused_kernels: true
  max_total_sequence_length: 1024
  train_global_batch_size: null
  train_micro_batch_size: 4
  max_grad_norm: 1.0
  optimizer:
    name: torch.optim.AdamW
    kwargs:
      lr: 0.01
  scheduler:
    name: constant
    warmup_steps: 4
    warmup_start_ratio: null
    decay_steps: null
    min_lr_ratio: 0.0
  lora:
    enabled: false
    dim: 8
    alpha: 32
    target_modules: null
    lora_A_init: uniform
  router_replay:
    enabled: false
  sequence_packing:
    enabled: true
    train_mb_tokens: null
    logprob_mb_tokens: null
    algorithm: min_slack
    share_prefixes: true
    scheduler: dp_balanced
    max_seqlen_per_dp_cp_rank: null
  dynamic_batching:
    enabled: true
    train_mb_tokens: null
    logprob_mb_tokens: null
    sequence_length_round: 1
  dtensor_cfg:
    context_parallel_size: 1
    sequence_parallel: false
    activation_checkpointing: false
    tensor_parallel_size: 1
    expert_parallel_size: 1
    dp_shard_size: null
    cpu_offload: false
  megatron_cfg:
    context_parallel_size: 1
    sequence_parallel: false
    activation_checkpointing: false
    enabled: false
    tensor_model_parallel_size: 1
    pipeline_model_parallel_size: 1
    virtual_pipeline_model_parallel_size: null
    num_layers_in_first_pipeline_stage: null
    num_layers_in_last_pipeline_stage: null
    expert_model_parallel_size: 1
    moe_aux_loss_coeff: 0.0
    freeze_moe_router: false
    moe_token_dispatcher_type: alltoall
    calculate_per_token_loss: true
  generation:
    backend: auto
    max_new_tokens: 4
    temperature: 1.0
    top_p: 1.0
    top_k: null
    stop_strings: null
    stop_token_ids: null
    batch_size: 64
    colocated:
      enabled: true
      resources:
        num_nodes: null
        gpus_per_node: null
    vllm_cfg:
      tensor_parallel_size: 1
      gpu_memory_utilization: auto
      enforce_eager: false
      refit_transport: auto
    vllm_kwargs: {}
data:
  train:
    data_path: problems.jsonl
    dataset_name: arithmetic
    subset: null
    split: null
    input_key: null
    output_key: null
    split_validation_size: 2.0
  validation:
    data_path: null
    dataset_name: null
    subset: null
    split: null
    input_key: null
    output_key: null
  shuffle: true
  system_prompt: null
  system_key: null
  prompt_template: null
  cache_dir: null
  encoding: null
  max_input_seq_length: null
checkpointing:
  enabled: true
  checkpoint_dir: null
  save_period: 10
  keep_top_k: 1
  metric_name: null
  higher_is_better: null
  stop_after_minutes: null
logger:
  log_dir: grpo_with_reference
  num_samples_to_print: 2
  wandb_enabled: false
  wandb:
    project: nemo-rl
    name: null
    group: null
    tags: []
    entity: null
  tensorboard_enabled: false
cluster:
  num_nodes: 1
  gpus_per_node: 0
  cpu_workers: null
  reservation_timeout_seconds: 120.0
  start_timeout_seconds: 7200.0
  call_timeout_seconds: 3600.0
  max_restarts: 3
dry_run: false
env:
  reward:
  - reward.py:score
  reward_weights: null
  timeout_seconds: 60.0
  num_workers: null
  on_other_nodes: false
  tools: []
  environment: null
  user: null
  agent: null
  tool_parser: null
  max_tool_output_chars: 10000
  episode_timeout_seconds: 1800.0
  max_concurrent_episodes: 256
  unfinished_reward: 0.0
  endpoint_host: "127.0.0.1"
  endpoint_port: 0
grpo:
  max_num_steps: 2
  max_num_epochs: null
  seed: 42
  val_period: 2
  val_at_start: true
  val_at_end: true
  max_val_samples: 256
  num_prompts_per_step: 2
  num_generations_per_prompt: 3
  max_rollout_turns: null
  normalize_rewards: true
  use_leave_one_out_baseline: false
  use_leave_one_out_std: false
  use_dynamic_sampling: false
  dynamic_sampling_max_gen_batches: 10
  overlong_filtering: false
  reward_shaping:
    enabled: false
    overlong_buffer_length: null
    overlong_buffer_penalty: 1.0
  async_grpo:
    enabled: false
    max_trajectory_age_steps: 1
    max_wait_seconds: null
    in_flight_weight_updates: false
    recompute_kv_cache_after_weight_updates: false
loss_fn:
  reference_policy_kl_penalty: 0.1
  kl_output_clamp_value: null
  entropy_bonus: 0.01
  ratio_clip_min: 0.2
  ratio_clip_max: 0.2
  ratio_clip_c: null
  use_cispo: false
  sequence_level_importance_ratios: false
  use_importance_sampling_correction: false
  truncated_importance_sampling_type: null
  truncated_importance_sampling_ratio: null
  truncated_importance_sampling_ratio_min: null
  token_level_loss: true
  normalize_by_max_length: false
