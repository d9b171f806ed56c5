# @package _global_
# RLOO (Ahmadian et al., 2024): REINFORCE on whole completions, against the mean reward of the others.
grpo:
  use_leave_one_out_baseline: true
  normalize_rewards: false

loss_fn:
  use_cispo: true  # with its weight clipped to exactly 1, this is REINFORCE
  ratio_clip_min: 0
  ratio_clip_max: 0
  normalize_by_max_length: true
