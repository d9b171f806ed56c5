# @package _global_
# PPO whose generation and training overlap, on separate GPUs. See docs/how-to/train-asynchronously.md.
ppo:
  async_ppo:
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
