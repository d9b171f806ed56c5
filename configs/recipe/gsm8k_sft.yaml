# @package _global_
# One epoch on GSM8K's worked solutions from the hub, validated on its test split.
sft:
  val_period: 50

policy:
  scheduler:
    name: cosine
    warmup_steps: 10

data:
  train:
    dataset_name: gsm8k

checkpointing:
  save_period: 50
