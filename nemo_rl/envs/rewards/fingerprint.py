from nemo_rl.runtime.user_code import object_digest as object_digest  # MOVED
