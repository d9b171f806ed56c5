# @package _global_
# Dr. GRPO (Liu et al., 2025): neither a group's deviation nor a completion's length scales its gradient.
grpo:
  normalize_rewards: false

loss_fn:
  normalize_by_max_length: true
