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
  train_global_batch_size: 3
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
data:
  train:
    data_path: chats.jsonl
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
  overlong: drop
  join_documents: true
  inter_document_masking: true
  packed_loss_mask: next_token
checkpointing:
  enabled: true
  checkpoint_dir: null
  save_period: 10
  keep_top_k: 1
  metric_name: null
  higher_is_better: null
  stop_after_minutes: null
logger:
  log_dir: dtensor_sft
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
sft:
  max_num_steps: 2
  max_num_epochs: null
  seed: 42
  val_period: 2
  val_at_start: true
  val_at_end: true
  max_val_samples: 256
  only_unmask_final: false
  unmask_all: false
