from nemo_rl.data.rows import MemoryRows as MemoryRows  # MOVED
