# GRPO on a reasoning-gym task. docs/how-to/train-on-reasoning-gym.md has the commands.
grpo:
  max_num_steps: 40
  num_prompts_per_step: 8
  num_generations_per_prompt: 8
  max_val_samples: null

policy:
  generation:
    max_new_tokens: 12
  optimizer:
    kwargs:
      lr: 2.0e-5

data:
  train:
    data_path: results/reasoning_gym_task/train.jsonl
  validation:
    data_path: results/reasoning_gym_task/validation.jsonl

env:
  # The accuracy is the mean of the first function, so it counts only full scores. Training follows the second.
  reward:
    - examples/reasoning_gym_task/scoring.py:solved
    - examples/reasoning_gym_task/scoring.py:score
  reward_weights: [0.0, 1.0]

cluster:
  runtime: local
