# @package _global_
# GSM8K from the hub, validated on its test split.
grpo:
  num_prompts_per_step: 8
  max_num_steps: 100
  val_period: 25

policy:
  optimizer:
    kwargs:
      lr: 2.0e-6

data:
  train:
    dataset_name: gsm8k
  system_prompt: 'Work through the problem step by step. End with "####" and the final number.'
