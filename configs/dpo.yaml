# DPO for a laptop: a small model learns to prefer right sums, in about three minutes.
# `nemo-rl dpo --cfg job` prints every key, and docs/reference/config.md explains them.
defaults:
  - class_defaults  # the config classes' own defaults
  - _self_
  - recipe: null
  - user_file  # --config FILE

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: 16
  optimizer:
    kwargs:
      lr: 5.0e-6

data:
  train:
    dataset_name: arithmetic
