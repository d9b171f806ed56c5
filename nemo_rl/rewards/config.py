"""The `env` section."""

from collections import Counter
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from nemo_rl.base.section import Section

MATH = "math"


class EnvConfig(Section):
    reward: list[str] = Field(default_factory=lambda: [MATH], min_length=1)
    reward_weights: list[float] | None = None
    timeout_seconds: PositiveFloat = 60
    num_workers: PositiveInt | None = None

    @property
    def weights(self) -> dict[str, float]:
        return dict(zip(self.reward, self.reward_weights or [1.0] * len(self.reward), strict=True))

    @field_validator("reward", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, reward: Any) -> Any:
        return [reward] if isinstance(reward, str) else reward

    @field_validator("reward")
    @classmethod
    def _names_functions(cls, rewards: list[str]) -> list[str]:
        for reward in rewards:
            where, _, function = reward.rpartition(":")
            if reward != MATH and not (where and function.isidentifier()):
                raise ValueError("give math, my_rewards.py:function or my.module:function, or a list of those")
        name, count = Counter(map(short_name, rewards)).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} functions are called {name}, and each needs a name of its own for its metric")
        return rewards

    @model_validator(mode="after")
    def _a_weight_for_each(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.reward):
            raise ValueError(f"reward_weights needs {len(self.reward)} numbers, one for each function of reward")
        return self


def short_name(reward: str) -> str:
    return reward.rpartition(":")[2]
