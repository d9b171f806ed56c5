# SFT for a laptop: a small model learns to write out sums, in about two minutes.
# `nemo-rl sft --cfg job` prints every key, and docs/reference/config.md explains them.
defaults:
  - class_defaults  # the config classes' own defaults
  - _self_
  - recipe: null
  - user_file  # --config FILE

policy:
  model_name: HuggingFaceTB/SmolLM2-135M-Instruct
  train_global_batch_size: 32
  optimizer:
    kwargs:
      lr: 2.0e-5

data:
  train:
    dataset_name: arithmetic
