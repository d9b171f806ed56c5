"""The `env` section of a config: reward functions, and the user's code for multi-turn episodes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

from pydantic import (
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nemo_rl.base.section import Section
from nemo_rl.data.sets import CODE_KEYS, PROGRAM_KEYS
from nemo_rl.envs.mcp.config import McpServerConfig
from nemo_rl.envs.names import BUILT_IN_REWARDS, CODE, JUDGE, MATH, is_code_name, is_model, short_name
from nemo_rl.envs.rewards.config import JUDGE_CONNECTION_KEYS, CodeConfig, JudgeConfig

# The keys that say where and how patiently scores are computed. A resumed run may change them.
KEYS_THAT_CHANGE_NO_SCORE = (
    *("num_workers", "timeout_seconds", "episode_timeout_seconds", "max_concurrent_episodes"),
    *("on_other_nodes", "endpoint_host", "endpoint_port", "pass_variables"),
    *(f"judge.{key}" for key in JUDGE_CONNECTION_KEYS),
)
# Keys that have an effect only together with one of the listed program keys.
_REQUIRED_PROGRAM_KEYS = {
    "episode_timeout_seconds": PROGRAM_KEYS,
    "max_concurrent_episodes": PROGRAM_KEYS,
    "pass_variables": PROGRAM_KEYS,
    "unfinished_reward": ("environment", "agent"),
    "tool_parser": ("tools", "environment", "agent", "mcp_servers"),
    "max_tool_output_chars": ("tools", "environment", "mcp_servers"),
    "gym_kwargs": ("gym",),
    "invalid_action_reward": ("gym",),
    "endpoint_host": ("agent",),
    "endpoint_port": ("agent",),
}


class EnvConfig(Section):
    """The `env` section: how completions are scored, and what answers the model in an episode of several turns."""

    reward: list[str] | None = Field(None, min_length=1)
    """The reward, or a list of rewards that are added up. Each is one of the built-in `math`, `code` and `judge`, a
    function such as `my_rewards.py:score`, or a reward model's hub id, folder, run folder or checkpoint. In GRPO, null
    means `math`, unless an environment, a game or an agent scores its own episodes. In distillation, null means no
    reward, and any reward is only logged.
    """

    reward_weights: list[float] | None = None
    """One weight for each entry of `reward`. With null, every weight is 1."""

    timeout_seconds: PositiveFloat = 60
    """The time limit, in seconds, of one call of a reward function, and of each call of your code within an episode.
    The rewards `code` and `judge` have limits of their own instead.
    """

    num_workers: PositiveInt | None = None
    """The number of processes that run the reward functions, and of sandboxes that the reward `code` uses at once.
    Null means the number of cores, up to 8, or 1 if one of the rewards is a model.
    """

    on_other_nodes: bool = False
    """Whether to use the whole Ray cluster, instead of the driver's node alone. The reward processes then run on the
    other nodes, and episodes of several turns on all nodes. See docs/reference/clusters.md#episodes.
    """

    code: CodeConfig = CodeConfig()
    """The limits of a program that the reward `code` runs."""

    judge: JudgeConfig = JudgeConfig()
    """The model that the reward `judge` asks, and its prompt."""

    tools: list[str] = Field(default_factory=list)
    """The tools that the model may call: one name or a list of names, each of a function or of a list of functions."""

    environment: str | None = None
    """The name of an environment class. Each episode gets a new instance of it. Null means none."""

    user: str | None = None
    """The name of a function that simulates the user by writing the user's next turn. Null means none."""

    agent: str | None = None
    """The name of a function that runs a whole episode by calling the model through OpenAI's or Anthropic's API. It
    cannot be combined with `tools`, `environment`, `user`, `gym` or `mcp_servers`. Null means none.
    """

    gym: str | None = Field(None, min_length=1)
    """A Gymnasium environment to play: an id such as `FrozenLake-v1` or `my.module:MyGame-v0`, or the name of a class
    or a function that makes one, such as `game.py:MyGame`. It needs no data. It cannot be combined with `environment`
    or `user`. Null means none. See docs/reference/gymnasium.md.
    """

    gym_kwargs: dict[str, Any] = Field(default_factory=dict)
    """The keyword arguments with which the environment of `gym` is made, such as `{is_slippery: false}`."""

    invalid_action_reward: float | None = Field(None, ge=-1e20, le=1e20)
    """The reward of a turn whose action `gym` cannot read. Null means 1 less than the lowest reward that a step of the
    game is known to give, and at most -1. See docs/reference/gymnasium.md#rewards.
    """

    mcp_servers: list[str | McpServerConfig] | None = None
    """The MCP servers whose tools the model may call. Each is a command, a URL, or a dict with the keys `command`,
    `args` and `env`, or `url` and `headers`. Each episode has its own session. Null means none. See
    docs/reference/mcp.md.
    """

    tool_parser: str | None = Field(None, min_length=1)
    """How tool calls are read from the model's text: the name of one of vLLM's tool parsers, or a `.json` file with a
    response template. With null, the run finds a parser that suits the chat template. See
    docs/reference/episodes.md#parsing-tool-calls.
    """

    max_tool_output_chars: PositiveInt = 10_000
    """The most characters of a tool's result that the model is shown. A longer result is cut."""

    episode_timeout_seconds: PositiveFloat = 1800
    """The time limit, in seconds, of a whole episode."""

    max_concurrent_episodes: PositiveInt = 256
    """The most episodes that run at once, on all nodes together. Each is a process."""

    unfinished_reward: float | None = Field(0.0, ge=-1e30, le=1e30)
    """The reward of an episode that ended before its environment or agent could score it. The episode never gets more
    than the worst finished episode of its group. With null, it is left out of training.
    """

    pass_variables: list[str] = Field(default_factory=list)
    """Which of the environment variables `HF_TOKEN`, `HUGGING_FACE_HUB_TOKEN`, `WANDB_API_KEY`, `RAY_AUTH_TOKEN`
    and the one with a judge's key an episode's process gets. It always gets all other variables. With `on_other_nodes`
    those are its node's, and any variable that is listed here has the driver's value.
    """

    endpoint_host: str = Field("127.0.0.1", min_length=1)
    """The address on which agents reach the model. `0.0.0.0` listens on every network interface."""

    endpoint_port: int = Field(0, ge=0, lt=2**16)
    """The port on which agents reach the model. 0 means any free port."""

    @property
    def functions(self) -> list[str]:
        """The names of the reward functions. The default is the math grader."""
        return self.reward or [MATH]

    @property
    def program(self) -> dict[str, list[str]]:
        """The names of the user's episode code, by config key. It is empty for single-turn episodes."""
        names = {key: _as_list(getattr(self, key)) for key in CODE_KEYS if getattr(self, key)}
        return names | {"mcp_servers": [server.label for server in self.servers]} if self.servers else names

    @property
    def servers(self) -> list[McpServerConfig]:
        """The entries of `mcp_servers`, each in its long form."""
        return list(map(McpServerConfig.of, self.mcp_servers or []))

    @property
    def may_score_itself(self) -> bool:
        """Whether episodes may have a reward that does not come from `reward`."""
        return bool(self.environment or self.agent or self.gym)

    @property
    def weights(self) -> dict[str, float]:
        """Each reward function's weight, by its name."""
        return dict(zip(self.functions, self.reward_weights or [1.0] * len(self.functions), strict=True))

    @property
    def unused_keys(self) -> dict[str, str]:
        """The keys that are set but have no effect, each with what it would need. In a mixture, a set may use them."""
        needs = {name: f"reward={name}" for name in (CODE, JUDGE) if name not in self.functions}
        for key, required in _REQUIRED_PROGRAM_KEYS.items():
            if self.program.keys().isdisjoint(required):
                needs[key] = " or ".join(required)
        fields = type(self).model_fields
        return {
            key: need
            for key, need in needs.items()
            if getattr(self, key) != fields[key].get_default(call_default_factory=True)
        }

    @field_validator("reward", "tools", "pass_variables", mode="before")
    @classmethod
    def _accept_a_single_name(cls, names: Any, info: ValidationInfo) -> Any:
        if names is None and info.field_name == "tools":
            return []
        return [names] if isinstance(names, str) else names

    @field_validator("mcp_servers", mode="before")
    @classmethod
    def _read_servers(cls, entries: Any) -> Any:
        """Validate each entry in the form that it has. pydantic would report the mistakes of both forms."""
        servers = []
        for entry in entries if isinstance(entries, list | tuple) else [] if entries is None else [entries]:
            if not isinstance(entry, str | Mapping | McpServerConfig):
                raise ValueError("give each server as one command, such as 'python server.py', or as a URL or a dict")
            try:
                server = McpServerConfig.of(entry) if isinstance(entry, str) else McpServerConfig.model_validate(entry)
            except ValidationError as error:
                mistake = error.errors()[0]
                if mistake["type"] == "extra_forbidden":
                    raise ValueError(
                        f"a server has no key {mistake['loc'][0]}; it has command, args and env, or url and headers"
                    ) from None
                where = "".join(f"{part}: " for part in mistake["loc"])
                raise ValueError(where + mistake["msg"].removeprefix("Value error, ")) from None
            servers.append(entry if isinstance(entry, str) else server)
        return servers or None

    @field_validator("tools", "environment", "user", "agent")
    @classmethod
    def _check_program_names(cls, names: str | list[str] | None) -> str | list[str] | None:
        if not all(map(is_code_name, _as_list(names))):
            raise ValueError("give my_file.py:name or my.module:name")
        return names

    @field_validator("reward")
    @classmethod
    def _check_reward_names(cls, rewards: list[str] | None) -> list[str] | None:
        if not all(name in BUILT_IN_REWARDS or is_code_name(name) or is_model(name) for name in rewards or []):
            raise ValueError(
                "give math, code, judge, my_rewards.py:function, my.module:function or a reward model's folder, or a "
                "list of those"
            )
        name, count = Counter(map(short_name, rewards or [MATH])).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{count} functions are called {name}, and each needs a name of its own for its metric")
        return rewards

    @model_validator(mode="after")
    def _check_weight_count(self) -> Self:
        if self.reward_weights is not None and len(self.reward_weights) != len(self.functions):
            raise ValueError(f"reward_weights needs {len(self.functions)} numbers, one for each function of reward")
        return self

    @model_validator(mode="after")
    def _check_agent_is_alone(self) -> Self:
        for key in self.program:
            if self.agent and key != "agent":
                raise ValueError(
                    f"{key} would be ignored, because the agent runs the whole episode; remove one of them"
                )
        return self

    @model_validator(mode="after")
    def _check_game_alone_answers(self) -> Self:
        if self.gym and self.gym.endswith(".py"):
            raise ValueError(f"gym names only a file; add the game's class or function, as in {self.gym}:MyGame")
        if self.gym and self.user:
            raise ValueError("gym and user would both write the next message to the model; remove one of them")
        if self.gym and self.environment:
            raise ValueError(
                "gym and environment would both start and score the episode; remove one of them, and give a game its "
                "tools with tools or mcp_servers"
            )
        return self


class UnscoredEnvConfig(EnvConfig):
    """The `env` section of an algorithm that needs no reward, such as distillation.

    It has the keys of GRPO's `env` section, but an unset `reward` means no reward instead of the math grader. Declare
    it in a `RolloutJob` as `env: nemo_rl.UnscoredEnvConfig = nemo_rl.UnscoredEnvConfig()`. If the job's updates do not
    depend on rewards, also set `learns_from_rewards = False`.
    """

    @property
    def functions(self) -> list[str]:
        """The names of the reward functions. By default there are none."""
        return self.reward or []


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []
