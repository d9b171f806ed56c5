# @package _global_
# DAPO (Yu et al., 2025): clip-higher, dynamic sampling, and no noise from completions that were cut off.
grpo:
  use_dynamic_sampling: true
  overlong_filtering: true
  reward_shaping:
    enabled: true

loss_fn:
  ratio_clip_max: 0.28
