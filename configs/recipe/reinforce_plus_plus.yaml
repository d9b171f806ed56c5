# @package _global_
# REINFORCE++ (Hu et al., 2025): PPO without a critic. The KL term is in the reward, and the whole step is whitened.
grpo:
  adv_estimator:
    name: reinforce_plus_plus
    minus_baseline: false

loss_fn:
  use_kl_in_reward: true
  reference_policy_kl_penalty: 1.0e-3
