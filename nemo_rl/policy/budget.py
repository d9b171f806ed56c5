from nemo_rl.policy.batching import Budget as Budget  # MOVED
