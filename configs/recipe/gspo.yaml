# @package _global_
# GSPO (Zheng et al., 2025): one ratio for a whole completion. It stays far closer to 1, hence the narrow clip.
grpo: {}  # so that it is offered for GRPO alone

loss_fn:
  sequence_level_importance_ratios: true
  token_level_loss: false
  ratio_clip_min: 3.0e-4
  ratio_clip_max: 4.0e-4
