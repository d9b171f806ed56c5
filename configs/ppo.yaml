# PPO for a laptop: a small model learns sums in a few minutes.
# `nemo-rl ppo --cfg job` prints every key, and docs/reference/config.md explains them.
defaults:
  - class_defaults  # the config classes' own defaults
  - _self_
  - recipe: null
  - user_file  # --config FILE

ppo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 20
  ppo_epochs: 2

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    kwargs:
      lr: 2.0e-5

value:
  optimizer:
    kwargs:
      lr: 5.0e-5

data:
  train:
    dataset_name: arithmetic
