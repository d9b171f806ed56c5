from nemo_rl.packing.layout import context_parallel_part as localise  # MOVED
