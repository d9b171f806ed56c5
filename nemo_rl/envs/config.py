"""The `env` section."""

import os
from collections import Counter
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, ValidationInfo, field_validator, model_validator

from nemo_rl.base.section import Section

MATH = "math"
# The keys that name the users' code of an episode. With any of them, an episode may have several turns.
PROGRAM_KEYS = ("tools", "environment", "user", "agent")
# The keys that only some of those read.
_READ_WITH = {
    **dict.fromkeys(("episode_timeout_seconds", "max_concurrent_episodes", "pass_variables"), PROGRAM_KEYS),
    "unfinished_reward": ("environment", "agent"),
    "tool_parser": ("tools", "environment", "agent"),
    "max_tool_output_chars": ("tools", "environment"),
    **dict.fromkeys(("endpoint_host", "endpoint_port"), ("agent",)),
}


class EnvConfig(Section):
    reward: list[str] | None = Field(None, min_length=1)
    reward_weights: list[float] | None = None
    timeout_seconds: PositiveFloat = 60
    num_workers: PositiveInt | None = None
    on_other_nodes: bool = False
    tools: list[str] = Field(default_factory=list)
    environment: str | None = None
    user: str | None = None
    agent: str | None = None
    tool_parser: str | None = Field(None, min_length=1)
    max_tool_output_chars: PositiveInt = 10_000
    episode_timeout_seconds: PositiveFloat = 1800
    max_concurrent_episodes: PositiveInt = 256
    unfinished_reward: float | None = Field(0.0, ge=-1e30, le=1e30)
    pass_variables: list[str] = Field(default_factory=list)
    endpoint_host: str = Field("127.0.0.1", min_length=1)
    endpoint_port: int = Field(0, ge=0, lt=2**16)

    @property
    def functions(self) -> list[str]:
        """The reward functions. Unless `reward` names some, the math grader scores what nothing else does."""
        return self.reward or [MATH]

    @property
    def program(self) -> dict[str, list[str]]:
        """By key, the names of the code that an episode runs. Empty for single turns."""
        named = {key: getattr(self, key) for key in PROGRAM_KEYS}
        return {key: [names] if isinstance(names, str) else names for key, names in named.items() if names}

    @property
    def weights(self) -> dict[str, float]:
        return dict(zip(self.functions, self.reward_weights or [1.0] * len(self.functions), strict=True))

    @field_validator("reward", "tools", "pass_variables", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, names: Any, info: ValidationInfo) -> Any:
        return [names] if isinstance(names, str) else [] if names is None and info.field_name == "tools" else names

    @field_validator(*PROGRAM_KEYS)
    @classmethod
    def _names_code(cls, names: str | list[str] | None) -> str | list[str] | None:
        if not all(map(_is_name, [names] if isinstance(names, str) else names or [])):
            raise ValueError("give my_file.py:name or my.module:name")
        return names

    @field_validator("reward")
    @classmethod
    def _names_functions(cls, rewards: list[str] | None) -> list[str] | None:
        if not all(reward == MATH or _is_name(reward) or is_model(reward) for reward in rewards or []):
            raise ValueError(
                "give math, my_rewards.py:function, my.module:function or a reward model's folder, or a list of those"
            )
        name, count = Counter(map(short_name, rewards or [MATH])).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} functions are called {name}, and each needs a name of its own for its metric")
        return rewards

    @model_validator(mode="after")
    def _a_weight_for_each(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.functions):
            raise ValueError(f"reward_weights needs {len(self.functions)} numbers, one for each function of reward")
        return self

    @model_validator(mode="after")
    def _keys_have_an_effect(self) -> Self:
        if self.agent and (other := next((key for key in self.program if key != "agent"), None)):
            raise ValueError(f"{other} would be ignored, because the agent runs the whole episode; remove one of them")
        for key, readers in _READ_WITH.items():
            default = type(self).model_fields[key].get_default(call_default_factory=True)
            if getattr(self, key) != default and self.program.keys().isdisjoint(readers):
                raise ValueError(f"{key} would be ignored without {' or '.join(readers)}; remove it")
        return self


class UnscoredEnvConfig(EnvConfig):
    """For an algorithm that learns from no reward, and only reports those that are named."""

    @property
    def functions(self) -> list[str]:
        return self.reward or []


def is_model(reward: str) -> bool:
    """Whether it names a reward model, by its folder or its id on the hub."""
    is_place = "/" in reward or os.path.isdir(reward)
    return is_place and reward != MATH and not _is_name(reward) and ".py" not in Path(reward).suffix


def _is_name(text: str) -> bool:
    where, _, name = text.rpartition(":")
    return bool(where) and name.isidentifier()


def short_name(reward: str) -> str:
    return Path(reward).name if is_model(reward) else reward.rpartition(":")[2]
