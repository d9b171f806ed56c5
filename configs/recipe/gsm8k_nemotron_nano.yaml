# @package _global_
# Nemotron 3 Nano on Megatron, sized for two nodes of eight 80 GB GPUs. It has only been simulated.
defaults:
  - gsm8k_moe
  - _self_

grpo:
  num_prompts_per_step: 128

policy:
  model_name: nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16
  megatron_cfg:
    pipeline_model_parallel_size: 2
    expert_model_parallel_size: 8
  generation:
    vllm_cfg:
      tensor_parallel_size: 2

cluster:
  num_nodes: 2
  gpus_per_node: 8
