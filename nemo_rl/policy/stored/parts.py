from nemo_rl.policy.stored import MODEL as MODEL  # MOVED
