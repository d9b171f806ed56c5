from nemo_rl.compat.simulated_gpu.device import simulated_gpu as simulated_gpu  # MOVED
