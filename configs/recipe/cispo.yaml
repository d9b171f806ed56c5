# @package _global_
# CISPO (MiniMax, 2025): the ratio is a weight that is clipped from above only, so every token keeps a gradient.
loss_fn:
  use_cispo: true
  ratio_clip_min: 1
  ratio_clip_max: 4
