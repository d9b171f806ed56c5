# @package _global_
# A bonus for the entropy of each next-token distribution, against early collapse.
loss_fn:
  entropy_bonus: 1.0e-3
