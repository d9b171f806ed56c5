from nemo_rl.compat.triton_autotuner import disable_autotuning as take_first_settings  # MOVED
