# @package _global_
# GDPO (Liu et al., 2026): each reward function is normalised on its own, so that none drowns out the others.
grpo:
  adv_estimator:
    name: gdpo
