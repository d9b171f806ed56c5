# @package _global_
# GRPO on GSM8K with a 1.5B model, sized for one 80 GB GPU.
defaults:
  - gsm8k
  - tis
  - _self_

grpo:
  num_prompts_per_step: 32

policy:
  model_name: Qwen/Qwen2.5-1.5B-Instruct
  sequence_packing:
    train_mb_tokens: 8192
  generation:
    max_new_tokens: 512

checkpointing:
  save_period: 25

cluster:
  gpus_per_node: 1
