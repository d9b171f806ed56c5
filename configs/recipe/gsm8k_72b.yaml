# @package _global_
# Qwen2.5-72B on the DTensor worker, sized for eight nodes of eight 80 GB GPUs. It has only been simulated.
defaults:
  - gsm8k_8b
  - _self_

grpo:
  num_prompts_per_step: 256

policy:
  model_name: Qwen/Qwen2.5-72B-Instruct
  train_global_batch_size: 1024
  generation:
    vllm_cfg:
      tensor_parallel_size: 8

cluster:
  num_nodes: 8
  gpus_per_node: 8
