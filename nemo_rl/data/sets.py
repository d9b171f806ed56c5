"""The data sets that the `data` section names: each training set, and each validation set with what it inherits."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from nemo_rl.data.config import ARITHMETIC, SEEDS, DataConfig, SourceConfig, TrainSourceConfig

TRAIN = "data.train"
VALIDATION = "data.validation"

# Hub data sets that come with validation rows. A name maps to the hub id, the default subset and the validation split.
_GSM8K = ("openai/gsm8k", "main", "test")
KNOWN_DATA_SETS = {"gsm8k": _GSM8K, "openai/gsm8k": _GSM8K}

# The keys with which a set overrides the `data` section's key of the same name.
DATA_KEYS = (
    *("chosen_key", "rejected_key", "system_key", "system_prompt", "prompt_template"),
    *("encoding", "overlong", "max_input_seq_length"),
)
# The keys with which a set overrides a key of another section. `run/set_settings.py` applies them.
OTHER_KEYS = ("max_total_sequence_length", "max_new_tokens", "max_rollout_turns")
# The keys of `env` that name the user's episode code, which is called the "program". Any of them allows several turns.
CODE_KEYS = ("tools", "environment", "user", "agent", "gym")  # these may also be given as Python objects
PROGRAM_KEYS = (*CODE_KEYS, "mcp_servers")


@dataclass(frozen=True)
class DataSet:
    """One set of training or validation rows, as the config describes it.

    Attributes:
        name: Its name in metrics. None if it is the only training or validation set, and was given no name.
        section: Where the config has it, such as `data.train` or `data.validation.aime`.
        source: Its entry in the config.
        role: `train`; `validation` for an entry of `data.validation`; `held out` for rows that a training set holds
            out; or `companion` for the validation rows that come with a known training set, such as GSM8K's test split.
        parent: The training set whose settings a validation set inherits.
    """

    name: str | None
    section: str
    source: SourceConfig
    role: Literal["train", "validation", "held out", "companion"] = "train"
    parent: "DataSet | None" = None

    @property
    def lineage(self) -> list["DataSet"]:
        """The sets whose keys apply to this one. A later set's keys override an earlier one's."""
        return [self.parent, self] if self.parent else [self]

    @property
    def is_built_in(self) -> bool:
        """Whether its rows are the built-in sums."""
        return not self.source.data_path and self.source.dataset_name == ARITHMETIC

    def setting(self, key: str) -> Any:
        """The value of one of `DATA_KEYS` or `OTHER_KEYS` that this set has or inherits, or else None."""
        owner = self._owner_of(key)
        return getattr(owner.source, key) if owner else None

    def key_name(self, key: str, otherwise: str) -> str:
        """The dotted key that a `setting` comes from, for messages. Without such a setting, it is `otherwise`."""
        owner = self._owner_of(key)
        return f"{owner.section}.{key}" if owner else otherwise

    def data_config[D: DataConfig](self, data: D) -> D:
        """The `data` section with this set's overrides."""
        overrides = {key: self.setting(key) for key in DATA_KEYS if self.setting(key) is not None}
        if overrides.get("system_prompt") == "":
            overrides["system_prompt"] = None
        return data.model_copy(update=overrides)

    def _owner_of(self, key: str) -> "DataSet | None":
        return next((owner for owner in reversed(self.lineage) if getattr(owner.source, key) is not None), None)


def training_sets(data: DataConfig) -> list[DataSet]:
    """The sets of `data.train`."""
    if isinstance(data.train, list):
        return [DataSet(source.name, f"{TRAIN}.{source.name}", source) for source in data.train]
    return [DataSet(data.train.name, TRAIN, data.train)]


def validation_sets(data: DataConfig) -> list[DataSet]:
    """The rows that training sets hold out, and the sets of `data.validation`.

    If `data.validation` names none, each known training set brings its companion. An empty list asks for none.

    Raises:
        ValueError: Two sets have the same name.
    """
    training = {dataset.name: dataset for dataset in training_sets(data)}
    wants_companions = not isinstance(data.validation, list) and not data.validation.location
    sets = []
    for parent in training.values():
        if held_out_size(parent):
            sets.append(replace(parent, role="held out"))
        elif wants_companions and _has_companion(parent.source):
            section = parent.section.replace(TRAIN, VALIDATION, 1)
            sets.append(DataSet(parent.name, section, _companion_source(parent.source), "companion", parent))
    for source in data.validation_sources:
        section = f"{VALIDATION}.{source.name}" if isinstance(data.validation, list) else VALIDATION
        # Without lists, the two sections describe one task, whatever they are called.
        is_pair = not isinstance(data.train, list) and not isinstance(data.validation, list)
        namesake = next(iter(training.values())) if is_pair else training.get(source.name)
        sets.append(DataSet(source.name, section, source, "validation", namesake))
    return _with_distinct_names(sets) if len(sets) > 1 else sets


def overridden_env(env: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    """The values of an `env` section, with a set's `env` keys in their place.

    A key takes with it the keys that only make sense beside its old value.
    """
    values = dict(env)
    if "reward" in keys:
        values["reward_weights"] = None
    if keys.get("agent"):
        values |= dict.fromkeys(PROGRAM_KEYS)
    elif any(keys.get(key) for key in PROGRAM_KEYS):
        values["agent"] = None
    if "gym" in keys:
        values |= {"gym_kwargs": {}, "invalid_action_reward": None}
    if keys.get("gym"):
        values |= {"environment": None, "user": None}
    elif keys.get("environment") or keys.get("user"):
        values["gym"] = None
    for key, value in keys.items():
        is_subsection = isinstance(values.get(key), dict) and isinstance(value, Mapping)
        values[key] = {**values[key], **value} if is_subsection else value
    return values


def held_out_size(dataset: DataSet) -> float:
    """The set's `split_validation_size`. It is 0 for an entry of `data.validation`."""
    return dataset.source.split_validation_size if isinstance(dataset.source, TrainSourceConfig) else 0


def _has_companion(source: SourceConfig) -> bool:
    is_known = source.dataset_name in (ARITHMETIC, SEEDS, *KNOWN_DATA_SETS) and not source.data_path
    return is_known and (source.split or "train").startswith("train")  # other splits may overlap validation


def _companion_source(source: SourceConfig) -> SourceConfig:
    keys = {"dataset_name", "subset", "input_key", "output_key", "image_key"}
    return SourceConfig(**source.model_dump(include=keys))


def _with_distinct_names(sets: list[DataSet]) -> list[DataSet]:
    by_name: dict[str, DataSet] = {}
    for dataset in sets:
        name = dataset.name or dataset.source.default_name
        if not name:
            raise ValueError(f"there are several validation sets, so {dataset.section} needs a name")
        if name in by_name:
            raise ValueError(
                f"{by_name[name].section}.split_validation_size makes a validation set called {name}, and "
                f"data.validation has one too; rename or remove one of them"
            )
        by_name[name] = replace(dataset, name=name)
    return list(by_name.values())
