from nemo_rl.compat.megatron_import import import_megatron as import_megatron  # MOVED
