"""The settings that apply to one data set: the job's keys, overridden by those of the set's entry.

Also here are the checks that each such key has an effect, and that each set's settings are complete.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from nemo_rl.config.validation import validate
from nemo_rl.data.config import DataConfig, SourceConfig
from nemo_rl.data.sets import DATA_KEYS, DataSet, overridden_env
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.names import JUDGE
from nemo_rl.errors import UserError

# The keys of a set that only a job with rollouts reads, and those that only a job with tokenised rows reads.
ROLLOUT_KEYS = ("env", "max_new_tokens", "max_rollout_turns", "num_generations_per_prompt")
TOKENISING_KEYS = ("max_total_sequence_length",)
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
                raise ValueError(str(error).removesuffix(".")) from None
    return env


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
    used: set[tuple[str, str]] = set()  # each key with the section that sets it, where "" stands for the job
    unused: dict[tuple[str, str], str] = {}
    for setting in settings:
        owners = [("", env.model_dump(exclude_defaults=True))]
        owners += [(f"{owner.section}.", owner.source.env or {}) for owner in setting.dataset.lineage]
        unused_keys = setting.env.unused_keys
        for prefix, keys in owners:
            used |= {(prefix, key) for key in keys if key not in unused_keys}
            unused |= {(prefix, key): unused_keys[key] for key in keys if key in unused_keys}
    for (prefix, key), need in unused.items():
        if (prefix, key) not in used:
            raise ValueError(f"{prefix}env: {key} would be ignored without {need}; remove it")
    for setting in settings:
        if JUDGE in setting.env.functions and (missing := setting.env.judge.missing_keys):
            whose = f" of {setting.dataset.section}" if setting.dataset.name else ""
            raise ValueError(f"The reward judge{whose} needs {' and '.join(f'env.judge.{key}' for key in missing)}")


def check_episode_keys(
    settings: Sequence[RolloutSettings], data: DataConfig, max_turns: int | None, algorithm: str
) -> None:
    """Refuse a limit on turns that no set with episodes has, and keys for prompts that only agents' sets have."""
    # Each owner of keys, with its name in messages, and the sets that it applies to.
    governed: dict[str, tuple[SourceConfig, list[RolloutSettings]]] = {}
    for setting in settings:
        for owner in setting.dataset.lineage:
            governed.setdefault(owner.section, (owner.source, []))[1].append(setting)
    _check_turns(f"{algorithm}.max_rollout_turns", max_turns, settings)
    _check_prompt_keys("data", data, settings)
    for section, (source, sets) in governed.items():
        _check_turns(f"{section}.max_rollout_turns", source.max_rollout_turns, sets)
        _check_prompt_keys(section, source, sets)


def _check_turns(key: str, turns: int | None, settings: Sequence[RolloutSettings]) -> None:
    if (turns or 1) > 1 and not any(setting.env.program for setting in settings):
        raise ValueError(
            f"{key}={turns} would be ignored, because nothing answers the model; set env.tools, env.environment, "
            "env.user or env.agent"
        )


def _check_prompt_keys(section: str, owner: Any, settings: Sequence[RolloutSettings]) -> None:
    if all(setting.env.agent for setting in settings):
        for key in _KEYS_THAT_AN_AGENT_IGNORES:
            if getattr(owner, key) is not None:
                raise ValueError(
                    f"{section}.{key} would be ignored, because env.agent writes its own prompts; remove it"
                )
