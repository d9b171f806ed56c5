"""The `env` section."""

from pydantic import field_validator

from nemo_rl.section import Section


class EnvConfig(Section):
    reward: str = "math"

    @field_validator("reward")
    @classmethod
    def _names_a_function(cls, reward: str) -> str:
        where, _, function = reward.rpartition(":")
        if reward != "math" and not (where and function.isidentifier()):
            raise ValueError("give math, my_rewards.py:function or my.module:function")
        return reward
