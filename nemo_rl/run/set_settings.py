"""The settings that apply to one data set: the job's keys, overridden by those of the set's entry.

Also here are the checks that each such key has an effect, and that each set's settings are complete.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.base import checksums
from nemo_rl.config.validation import validate
from nemo_rl.data.config import DataConfig, SourceConfig
from nemo_rl.data.sets import DATA_KEYS, DataSet, overridden_env
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.names import JUDGE, MATH
from nemo_rl.errors import UserError

# The keys of a set that only a job with rollouts reads, and those that only a job with tokenised rows reads.
ROLLOUT_KEYS = ("env", "max_new_tokens", "max_rollout_turns", "num_generations_per_prompt")
TOKENISING_KEYS = ("max_total_sequence_length", "system_prompt", "system_key", "prompt_template", "overlong")
_KEYS_THAT_AN_AGENT_IGNORES = ("system_prompt", "system_key", "prompt_template", "max_input_seq_length")


@dataclass(frozen=True)
class RolloutSettings:
    """How the episodes of one data set are played and scored."""

    dataset: DataSet
    env: EnvConfig
    max_new_tokens: int
    max_turns: int


def env_of(dataset: DataSet, env: EnvConfig) -> EnvConfig:
    """The job's `env` section with a set's keys. Raises `ValueError` if the result is not valid."""
    for owner in dataset.lineage:
        if owner.source.env:
            try:
                env = validate(
                    type(env), overridden_env(env.model_dump(), owner.source.env), section=f"{owner.section}.env"
                )
            except UserError as error:
                raise ValueError(str(error)) from None
    return env


def digest_of_values(values: Mapping[str, Any]) -> str:
    """Hash config values by dotted key. Their order, null values, and 1 in place of 1.0 make no difference."""
    stated = {key: value for key, value in values.items() if value is not None}
    with_floats = json.loads(json.dumps(stated), parse_int=float)
    return checksums.of_bytes(json.dumps(with_floats, sort_keys=True).encode())[:16]


def check_keys_are_read(sets: Iterable[DataSet], data: DataConfig, unread_keys: Sequence[str], title: str) -> None:
    """Refuse a set that has one of `unread_keys`, or that overrides a key which this kind of `data` section lacks."""
    unread = [*unread_keys, *(key for key in DATA_KEYS if key not in type(data).model_fields)]
    for dataset in sets:
        for key in unread:
            if getattr(dataset.source, key, None) is not None:
                raise ValueError(
                    f"{dataset.section}.{key} would be ignored, because {title} has no use for it; remove it"
                )


def check_length_limits(sets: Iterable[DataSet], policy_limit: int | None) -> None:
    """Refuse a set whose sequences may be longer than the policy's, which its memory is planned for."""
    for dataset in sets:
        limit = dataset.source.max_total_sequence_length
        if limit and policy_limit and limit > policy_limit:
            raise ValueError(
                f"{dataset.section}.max_total_sequence_length={limit} is more than "
                f"policy.max_total_sequence_length={policy_limit}, which limits every set; raise the second"
            )


def check_env_keys(env: EnvConfig, settings: Sequence[RolloutSettings]) -> None:
    """Refuse a key of `env`, or of a set's `env`, that no set uses; and a judge that lacks a setting."""
    _check_are_used("env", env.model_dump(exclude_defaults=True), settings)
    for section, (source, governed_sets) in _by_owner(settings).items():
        _check_are_used(f"{section}.env", source.env or {}, governed_sets)
    is_default_reward = env.reward in (None, [MATH])  # a stored config has the default written out
    if not is_default_reward and all(map(_names_its_reward, settings)):
        raise ValueError("env.reward would be ignored, because every data set names its own reward; remove it")
    for setting in settings:
        if JUDGE in setting.env.functions and (missing := setting.env.judge.missing_keys):
            whose = f" of {setting.dataset.section}" if setting.dataset.name else ""
            raise ValueError(f"The reward judge{whose} needs {' and '.join(f'env.judge.{key}' for key in missing)}")


def check_episode_keys(
    settings: Sequence[RolloutSettings], data: DataConfig, max_turns: int | None, algorithm: str
) -> None:
    """Refuse a limit on turns that no set with episodes has, and keys for prompts that only agents' sets have."""
    _check_turns(f"{algorithm}.max_rollout_turns", max_turns, settings)
    _check_prompt_keys("data", data, settings)
    for section, (source, sets) in _by_owner(settings).items():
        _check_turns(f"{section}.max_rollout_turns", source.max_rollout_turns, sets)
        _check_prompt_keys(section, source, sets)


def _by_owner(settings: Sequence[RolloutSettings]) -> dict[str, tuple[SourceConfig, list[RolloutSettings]]]:
    """By section, each entry of the config with the sets that its keys apply to: itself, and any that inherit."""
    by_owner: dict[str, tuple[SourceConfig, list[RolloutSettings]]] = {}
    for setting in settings:
        for owner in setting.dataset.lineage:
            _, governed_sets = by_owner.setdefault(owner.section, (owner.source, []))
            governed_sets.append(setting)
    return by_owner


def _check_are_used(section: str, keys: Iterable[str], settings: Sequence[RolloutSettings]) -> None:
    for key in keys:
        if all(key in setting.env.unused_keys for setting in settings):
            raise ValueError(f"{section}: {key} would be ignored without {settings[0].env.unused_keys[key]}; remove it")


def _names_its_reward(settings: RolloutSettings) -> bool:
    return any("reward" in (owner.source.env or {}) for owner in settings.dataset.lineage)


def _check_turns(key: str, turns: int | None, settings: Sequence[RolloutSettings]) -> None:
    if (turns or 1) > 1 and not any(setting.env.program for setting in settings):
        raise ValueError(
            f"{key}={turns} would be ignored, because nothing answers the model; set env.tools, env.environment, "
            "env.user, env.agent, env.gym or env.mcp_servers"
        )


def _check_prompt_keys(section: str, owner: Any, settings: Sequence[RolloutSettings]) -> None:
    if all(setting.env.agent for setting in settings):
        for key in _KEYS_THAT_AN_AGENT_IGNORES:
            if getattr(owner, key) is not None:
                raise ValueError(
                    f"{section}.{key} would be ignored, because env.agent writes its own prompts; remove it"
                )
