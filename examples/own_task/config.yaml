# GRPO on data and rewards of your own. From the top of the clone:
#   uv run examples/run_grpo.py --config examples/own_task/config.yaml
grpo:
  max_num_steps: 10

data:
  train:
    data_path: examples/own_task/opposites.jsonl
    split_validation_size: 8

env:
  reward:
    - examples/own_task/rewards.py:names_it
    - examples/own_task/rewards.py:brevity
  reward_weights: [1.0, 0.5]

policy:
  generation:
    max_new_tokens: 16
