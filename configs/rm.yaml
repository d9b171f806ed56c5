# A reward model for a laptop: it learns to score right sums higher, in about two minutes.
# `nemo-rl rm --cfg job` prints every key, and docs/reference/config.md explains them.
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
      lr: 2.0e-5

data:
  train:
    dataset_name: arithmetic
