# Distillation for a laptop: a small model learns to answer sums as a larger one does, in about eight minutes.
# `nemo-rl distillation --cfg job` prints every key, and docs/reference/config.md explains them.
defaults:
  - class_defaults  # the config classes' own defaults
  - _self_
  - recipe: null
  - user_file  # --config FILE

distillation:
  num_prompts_per_step: 16
  num_generations_per_prompt: 1
  max_num_steps: 20

teacher:
  model_name: HuggingFaceTB/SmolLM2-360M-Instruct

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  optimizer:
    kwargs:
      lr: 5.0e-5

data:
  train:
    dataset_name: arithmetic
