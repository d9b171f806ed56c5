from nemo_rl.tracking.metrics import Timer as Timer  # MOVED
