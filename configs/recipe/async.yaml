# @package _global_
# Generation and training overlap, on GPUs of their own. See docs/how-to/train-asynchronously.md.
grpo:
  async_grpo:
    enabled: true
    max_trajectory_age_steps: 2
    in_flight_weight_updates: true
loss_fn:
  use_importance_sampling_correction: true
  truncated_importance_sampling_ratio: 2
policy:
  generation:
    colocated:
      enabled: false
