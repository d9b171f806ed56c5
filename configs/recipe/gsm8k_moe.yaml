# @package _global_
# GSPO with a mixture of experts on Megatron, sized for four nodes of eight 80 GB GPUs.
defaults:
  - gsm8k_1gpu
  - gspo
  - _self_

grpo:
  num_prompts_per_step: 256

policy:
  model_name: Qwen/Qwen3-30B-A3B
  max_total_sequence_length: 4096
  train_global_batch_size: 512
  optimizer:
    kwargs:
      lr: 1.0e-6
  megatron_cfg:
    enabled: true
    pipeline_model_parallel_size: 2
    expert_model_parallel_size: 8
    activation_checkpointing: true
  generation:
    max_new_tokens: 3072
    vllm_cfg:
      tensor_parallel_size: 4

cluster:
  num_nodes: 4
  gpus_per_node: 8
