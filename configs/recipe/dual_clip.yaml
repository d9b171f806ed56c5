# @package _global_
# Dual-clip PPO (Ye et al., 2020): a large ratio cannot blow up a negative advantage.
loss_fn:
  ratio_clip_c: 3
