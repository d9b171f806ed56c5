from nemo_rl.runtime.ray.group import ANSWER_SECONDS as ANSWER_SECONDS  # MOVED
