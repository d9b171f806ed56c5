# PPO for a laptop: a small model learns sums in a few minutes.
# `nemo-rl ppo --cfg job` prints every key, and docs/reference/config.md explains them.
defaults:
  - class_defaults  # the config classes' own defaults
  - _self_
  - recipe: null
  - user_file  # --config FILE

ppo:
  num_prompts_per_step: 16
  num_generations_per_prompt: 2
  max_num_steps: 30
  ppo_epochs: 2

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    kwargs:
      lr: 2.0e-5

value:
  optimizer:
    kwargs:
      lr: null  # it depends on the task; see the description of `value`

data:
  train:
    dataset_name: arithmetic
