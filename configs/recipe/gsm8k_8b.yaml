# @package _global_
# The same with an 8B model, sized for one node of eight 80 GB GPUs.
defaults:
  - gsm8k_1gpu
  - _self_

grpo:
  num_prompts_per_step: 128

policy:
  model_name: Qwen/Qwen3-8B
  max_total_sequence_length: 4096
  train_global_batch_size: 256
  optimizer:
    kwargs:
      lr: 1.0e-6
  sequence_packing:
    train_mb_tokens: 16384
  dtensor_cfg:
    activation_checkpointing: true
  generation:
    max_new_tokens: 3072

cluster:
  gpus_per_node: 8
