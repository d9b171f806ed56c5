# GRPO for a laptop: a small model learns sums in a few minutes.
# `nemo-rl grpo --cfg job` prints every key, and docs/reference/config.md explains them.
defaults:
  - class_defaults  # the config classes' own defaults
  - _self_
  - recipe: null
  - user_file  # --config FILE

grpo:
  num_prompts_per_step: 4
  num_generations_per_prompt: 8
  max_num_steps: 20

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    kwargs:
      lr: 2.0e-5

data:
  train:
    dataset_name: arithmetic
