# @package _global_
# DeepSeek-V3 on Megatron, sized for 64 nodes of eight 80 GB GPUs. It has only been simulated.
defaults:
  - gsm8k_moe
  - _self_

grpo:
  num_prompts_per_step: 1024

policy:
  model_name: deepseek-ai/DeepSeek-V3
  train_global_batch_size: 4096
  megatron_cfg:
    tensor_model_parallel_size: 2
    sequence_parallel: true
    pipeline_model_parallel_size: 16
    expert_model_parallel_size: 8
    expert_tensor_parallel_size: 1  # so that a token's experts are all on its node
  generation:
    vllm_cfg:
      tensor_parallel_size: 64

cluster:
  num_nodes: 64
  gpus_per_node: 8
