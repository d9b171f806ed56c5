# @package _global_
# Truncated importance sampling, for the gap between the generator's probabilities and the trainer's.
loss_fn:
  use_importance_sampling_correction: true
  truncated_importance_sampling_ratio: 2
