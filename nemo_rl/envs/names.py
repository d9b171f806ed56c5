"""What an entry of the `env` section names: a built-in reward, a reward model, or the user's code.

Each reward process imports this module as it starts, so it imports neither pydantic nor the config classes.
"""

import os
from pathlib import Path

# The entries of `env.reward` that stand for the built-in rewards.
MATH = "math"
CODE = "code"
JUDGE = "judge"
BUILT_IN_REWARDS = (MATH, CODE, JUDGE)


def is_model(reward: str) -> bool:
    """Whether an entry of `env.reward` names a reward model, by its folder or its id on the hub."""
    is_path = "/" in reward or os.path.isdir(reward)
    return is_path and reward not in BUILT_IN_REWARDS and not is_code_name(reward) and ".py" not in Path(reward).suffix


def is_code_name(text: str) -> bool:
    """Whether the text has the form `file.py:name` or `my.module:name`."""
    location, _, name = text.rpartition(":")
    return bool(location) and name.isidentifier()


def short_name(reward: str) -> str:
    """Return the name that metrics use for an entry of `env.reward`: its function's name, or its model's folder."""
    return Path(reward).name if is_model(reward) else reward.rpartition(":")[2]
