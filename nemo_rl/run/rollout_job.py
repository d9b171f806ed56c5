"""`RolloutJob`, the base class of an algorithm that trains on what the policy samples, and the base of its section.

Like `job.py`, this module imports no torch.
"""

from __future__ import annotations

from typing import Any, ClassVar, Self

from pydantic import PositiveInt, model_validator

from nemo_rl.client.config import DEFAULT_MAX_NEW_TOKENS, DEFAULT_MODEL, SamplingPolicyConfig
from nemo_rl.data import arithmetic
from nemo_rl.data.config import ARITHMETIC, LENGTH_KEY, SEEDS, PromptDataConfig
from nemo_rl.data.sets import DataSet, training_sets, validation_sets
from nemo_rl.envs.config import EnvConfig
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.rollouts.config import AsyncConfig, Compared, CurriculumConfig
from nemo_rl.run import set_settings
from nemo_rl.run.job import Job, LoopConfig
from nemo_rl.run.set_settings import RolloutSettings

DEFAULT_MAX_TURNS = 20


class RolloutConfig(LoopConfig):
    """The base of a `RolloutJob`'s section. To `LoopConfig` it adds how much each step samples."""

    num_prompts_per_step: PositiveInt = 4
    """The number of prompts in a step. The completions of one prompt form a group."""

    num_generations_per_prompt: PositiveInt = 1
    """The number of completions, or episodes, that are sampled for each prompt."""

    num_val_generations_per_prompt: PositiveInt = 1
    """The number of completions for each validation prompt. With 1, validation is greedy. With more, it samples as
    training does, and averages each prompt's results.
    """

    max_rollout_turns: PositiveInt | None = None
    """The most turns that the model may take in one episode. Null means 20. A value above 1 needs `env.tools`,
    `env.environment`, `env.user`, `env.agent`, `env.gym` or `env.mcp_servers`. See
    docs/reference/episodes.md#stop-reasons.
    """


class RolloutJob(Job):
    """An algorithm that trains on what the policy samples. Its loop takes scored groups from `run.rollouts`.

    A row is a prompt, for which `run.rollouts` samples and scores a group of episodes. The job's section derives from
    `RolloutConfig`, and a step takes `num_prompts_per_step` prompts. Rewards, tools and agents work as in GRPO, through
    the sections `env` and `policy.generation`. By default, checkpoints are ranked by `validation/accuracy`.

    `run.to_batch` takes groups or episodes. Its batch has the per-sequence column `episode`, and the per-target columns
    `advantage`, `reward`, `generation_logprobs` and `version`.
    """

    section_base = RolloutConfig
    can_sample = True
    unread_set_keys = ()

    learns_from_rewards: ClassVar[bool] = True
    """Whether the updates depend on rewards. If False, rewards are only logged: a step continues when every reward
    fails, and constant rewards get no warning.
    """

    ranking_metrics: ClassVar[dict[str, bool]] = {
        "validation/accuracy": True,
        "validation/reward": True,
        "validation/avg_length": False,
        "train/reward": True,
        "train/loss": False,
    }

    _is_evaluation: bool = False

    policy: SamplingPolicyConfig = SamplingPolicyConfig(model_name=DEFAULT_MODEL)
    data: PromptDataConfig = PromptDataConfig()
    env: EnvConfig = EnvConfig()
    """The reward functions, and your code for episodes of several turns. Code is named as `my_file.py:name` or
    `my.module:name`. See docs/reference/rewards.md and docs/reference/episodes.md.
    """

    @property
    def loop(self) -> RolloutConfig:
        """The algorithm's config section."""
        section: RolloutConfig = getattr(self, self.algorithm)
        return section

    @property
    def async_rollouts(self) -> AsyncConfig:
        """Whether and how sampling overlaps with training. By default it does not; override this to turn it on."""
        return AsyncConfig()

    @property
    def async_key(self) -> str:
        """The key of the section that `async_rollouts` returns, for messages."""
        fields = (name for name, section in self.loop if isinstance(section, AsyncConfig))
        return f"{self.algorithm}.{next(fields, 'async_rollouts')}"

    @property
    def curriculum(self) -> CurriculumConfig:
        """Whether prompts are drawn by their pass rates. By default they are not; override this to turn it on."""
        return CurriculumConfig()

    @property
    def max_draws(self) -> int | None:
        """The most batches of prompts that a step may sample to find groups whose rewards differ.

        The default is None, which means no dynamic sampling. Override this to turn dynamic sampling on.
        """
        return None

    @property
    def compared(self) -> Compared:
        """What must differ between a group's episodes for the algorithm to learn from the group.

        It is `"rewards"` by default, `"turn_returns"` for the returns from each turn on, or `"functions"` for the
        values of each reward function. Dynamic sampling, the curriculum and the warning about constant rewards use it.
        """
        return "rewards"

    @property
    def rows_per_step(self) -> int:
        """The number of prompts that one step takes."""
        return self.loop.num_prompts_per_step

    def optimizer_steps(self, rows: int) -> int:
        """Count one optimizer step for each `policy.train_global_batch_size` episodes."""
        episodes = rows * self.loop.num_generations_per_prompt
        return -(-episodes // (self.policy.train_global_batch_size or episodes))

    @property
    def max_turns(self) -> int:
        """The most turns of the model in an episode: `max_rollout_turns`, or its default."""
        return self.loop.max_rollout_turns or DEFAULT_MAX_TURNS

    @property
    def max_new_tokens(self) -> int:
        """The most tokens of one turn: `policy.generation.max_new_tokens`, or its default. A set may override it."""
        default = arithmetic.MAX_NEW_TOKENS if self._answers_sums else DEFAULT_MAX_NEW_TOKENS
        return self.policy.generation.max_new_tokens or min(default, self.policy.max_total_sequence_length or default)

    def for_evaluation(self) -> Self:
        """A copy that has only the policy, and whose default of `max_new_tokens` follows the validation data."""
        job = self.model_copy()
        job._is_evaluation = True
        return job

    @property
    def models(self) -> dict[str, PolicyConfig]:
        return {"policy": self.policy} if self._is_evaluation else super().models

    @property
    def _answers_sums(self) -> bool:
        """Whether all that the job samples is short answers to the built-in sums."""
        if self._is_evaluation and self.data.validation_sources:
            sets = validation_sets(self.data) if len(self.data.validation_sources) == 1 else []
        else:
            sets = training_sets(self.data) if self.is_on_built_in_data else []
        return len(sets) == 1 and sets[0].is_built_in and not set_settings.env_of(sets[0], self.env).program

    @property
    def max_new_tokens_by_set(self) -> dict[str | None, int]:
        """The most tokens of one turn in each training set, by the name that `group.problem.dataset` has."""
        return {dataset.name: self.settings_of(dataset).max_new_tokens for dataset in training_sets(self.data)}

    def settings_of(self, dataset: DataSet) -> RolloutSettings:
        """The `env` section and the limits of one of `data_sets`."""
        inherited_limit = min(self.max_new_tokens, dataset.setting("max_total_sequence_length") or self.max_new_tokens)
        return RolloutSettings(
            dataset,
            env=set_settings.env_of(dataset, self.env),
            max_new_tokens=dataset.setting("max_new_tokens") or inherited_limit,
            max_turns=dataset.setting("max_rollout_turns") or self.max_turns,
        )

    @property
    def rollout_settings(self) -> list[RolloutSettings]:
        """The settings of each of `data_sets`."""
        return [self.settings_of(dataset) for dataset in self.data_sets]

    @property
    def has_episodes(self) -> bool:
        """Whether any set has episodes of several turns."""
        return any(settings.env.program for settings in self.rollout_settings)

    def resolved(self) -> dict[str, Any]:
        values = self.model_dump()
        values["policy"]["generation"]["max_new_tokens"] = self.max_new_tokens
        if any(self.settings_of(dataset).env.program for dataset in training_sets(self.data)):
            values[self.algorithm]["max_rollout_turns"] = self.max_turns
        if not any(settings.env.may_score_itself for settings in self.rollout_settings):
            values["env"]["reward"] = self.env.functions or None
        return values

    @model_validator(mode="before")
    @classmethod
    def _a_game_has_seeds_in_place_of_sums(cls, values: Any) -> Any:
        """The default data is the built-in sums, which mean nothing to a game."""
        data = values.get("data", {}) if isinstance(values, dict) else None
        train = data.get("train", {"dataset_name": ARITHMETIC}) if isinstance(data, dict) else None
        if not isinstance(train, dict) or train.get("data_path") or train.get("dataset_name") != ARITHMETIC:
            return values
        games = [env["gym"] for env in (values.get("env"), train.get("env")) if isinstance(env, dict) and "gym" in env]
        if games and games[-1]:
            return values | {"data": values.get("data", {}) | {"train": train | {"dataset_name": SEEDS}}}
        return values

    @model_validator(mode="after")
    def _rows_suit_the_games(self) -> Self:
        for settings in self.rollout_settings:
            dataset, env = settings.dataset, settings.env
            if env.gym and dataset.is_built_in:
                raise ValueError(
                    f"{dataset.section} has the built-in sums, which env.gym={env.gym} cannot play; set its "
                    f"dataset_name to {SEEDS}, or its env.gym to null"
                )
        return self

    @model_validator(mode="after")
    def _completions_can_reach_their_limit(self) -> Self:
        policy_limit = self.policy.max_total_sequence_length
        _check_room("policy.generation.max_new_tokens", self.policy.generation.max_new_tokens, LENGTH_KEY, policy_limit)
        for dataset in self.data_sets:
            _check_room(
                f"{dataset.section}.max_new_tokens",
                dataset.source.max_new_tokens,
                dataset.key_name("max_total_sequence_length", otherwise=LENGTH_KEY),
                dataset.setting("max_total_sequence_length") or policy_limit,
            )
        return self

    @model_validator(mode="after")
    def _episode_keys_have_an_effect(self) -> Self:
        settings = self.rollout_settings
        set_settings.check_env_keys(self.env, settings)
        set_settings.check_episode_keys(settings, self.data, self.loop.max_rollout_turns, self.algorithm)
        return self

    @model_validator(mode="after")
    def _curriculum_has_pass_rates(self) -> Self:
        if self.curriculum.enabled and self.loop.num_generations_per_prompt < 2:
            raise ValueError(f"a curriculum needs {self.algorithm}.num_generations_per_prompt of at least 2")
        return self

    @model_validator(mode="after")
    def _minibatches_divide_the_rollouts(self) -> Self:
        rollouts = self.loop.num_prompts_per_step * self.loop.num_generations_per_prompt
        size = self.policy.train_global_batch_size or rollouts
        if rollouts % size:
            raise ValueError(
                f"policy.train_global_batch_size={size} must divide the {rollouts} rollouts of a step "
                f"({self.algorithm}.num_prompts_per_step times {self.algorithm}.num_generations_per_prompt)"
            )
        return self


def _check_room(new_key: str, new_tokens: int | None, total_key: str, total_tokens: int | None) -> None:
    if new_tokens and total_tokens and new_tokens > total_tokens:
        raise ValueError(
            f"{new_key}={new_tokens} is more than {total_key}={total_tokens}, which limits a prompt and its completion "
            "together; raise the second"
        )
