from nemo_rl.packing.plan import FlopsModel as FlopsModel  # MOVED
