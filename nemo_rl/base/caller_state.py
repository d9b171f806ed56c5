from nemo_rl.base.interpreter import restoring_caller_state as restoring_caller_state  # MOVED
