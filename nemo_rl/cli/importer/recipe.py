"""Reading a recipe of NVIDIA's NeMo RL, with the files that it inherits from and the user's overrides."""

import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from nemo_rl.algorithms.registry import ALGORITHMS
from nemo_rl.cli.importer.interpolations import (
    has_variable,
    is_computed,
    resolve_keeping_variables,
    resolve_with_current_values,
)
from nemo_rl.cli.importer.sets import RecipeSets
from nemo_rl.config.limits import check_aliases
from nemo_rl.data.sets import TRAIN, VALIDATION
from nemo_rl.errors import UserError, first_line
from nemo_rl.run.job import PairJob

_OVERRIDE = "_override_"  # a section with this key set replaces the inherited section, instead of merging with it
# The boolean keys whose truth the rules test. Other booleans are carried over, and our config parses them
# in the same way.
_SWITCHES = (
    "enabled",
    "add_bos",
    "add_eos",
    "extract_answer",
    "match_all_linear",
    "sequence_parallel",
    "higher_is_better",
    "normalize_rewards",
    "use_leave_one_out_baseline",
    "use_dynamic_sampling",
    "val_at_start",
    "val_at_end",
    "force_on_policy_ratio",
    "use_importance_sampling_correction",
    "use_on_policy_kl_approximation",
    "zero_outside_topk",
    "use_multiple_dataloader",
    "freeze_vision_tower",
    "use_kl_in_reward",
    "minus_baseline",
)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Recipe:
    """A resolved recipe, in three views. They differ in the values that come from environment variables."""

    path: Path
    sections: dict[str, Any]  # for the rules: a variable's value if it is a number or a boolean, but never its text
    with_variables: dict[str, Any]  # for output: each variable as an interpolation
    with_current_values: dict[str, Any]  # for checks: each variable's value, which must not be written or printed

    @classmethod
    def open(cls, name: str, overrides: Sequence[str] = ()) -> Self:
        """Read the recipe in the file `name`, and apply overrides of the form `key=value`.

        Raises:
            UserError: A file or an override cannot be read, or an interpolation cannot be resolved.
        """
        path = Path(name).expanduser()
        try:
            changes = _parse_overrides(overrides)
            merged = _with_overrides(_load_with_parents(path), changes)
            with_variables = resolve_keeping_variables(merged)
        except (OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(f"Cannot resolve {name}: {_on_one_line(error)}") from error
        try:
            with_current_values = resolve_with_current_values(merged)
        except OmegaConfBaseException as error:  # its message may quote the variable's text, so it is not shown
            raise UserError(
                f"Cannot resolve {error.full_key} in {name} with the value of its environment variable. Change the "
                "variable, or give the key a value."
            ) from None
        sections = _value_for_rules("", with_variables, with_current_values)
        return cls(path, sections, with_variables, with_current_values)

    @cached_property
    def algorithm(self) -> str:
        """The name of the recipe's algorithm section, such as "grpo". Raises UserError unless it has exactly one."""
        found = [name for name in ALGORITHMS if self.sections.get(name)]
        if len(found) != 1:
            raise UserError(
                f"{self.path} must have one of the sections {', '.join(ALGORITHMS)}, but has "
                f"{' and '.join(found) or 'none'}."
            )
        return found[0]

    @property
    def has_generation(self) -> bool:
        """Whether the recipe's algorithm samples from the policy."""
        return bool(self.get("policy.generation"))

    @property
    def has_pairs(self) -> bool:
        """Whether the recipe's algorithm trains on preference pairs."""
        return issubclass(ALGORITHMS[self.algorithm], PairJob)

    @property
    def trained_models(self) -> list[str]:
        """The sections of the models that the recipe's algorithm trains."""
        return ["policy", "value"] if self.algorithm == "ppo" else ["policy"]

    @cached_property
    def sets(self) -> RecipeSets:
        """The recipe's data sets."""
        return RecipeSets.read(self.get("data"), self.has_pairs)

    def get(self, key: str, default: Any = None) -> Any:
        """Return the value of a dotted key, or `default` if the key is missing or null."""
        value = look_up(self.sections, key)
        return default if value is None else value

    def leaves(self) -> Iterator[tuple[str, Any]]:
        """Yield each dotted key with its value. An empty section counts as a value.

        A list counts as one value too, except for a list of data sets, whose keys are like `data.train.0.data_path`.
        """
        return _leaves(self.sections, prefix="")

    def find_file(self, name: str) -> Path | None:
        """Find a file or folder that the recipe names, from the working directory or any folder above the recipe.

        A recipe's paths are relative to the root of NeMo RL's repository, which is somewhere above the recipe.
        """
        candidates = (folder / Path(name).expanduser() for folder in (Path.cwd(), *self.path.resolve().parents))
        return next((candidate for candidate in candidates if candidate.exists()), None)


def look_up(sections: Mapping[str, Any], key: str) -> Any:
    """Return the value of a dotted key in nested dicts and lists, or None if it is missing."""
    value: Any = sections
    for name in key.split("."):
        if isinstance(value, list) and name.isdecimal() and int(name) < len(value):
            value = value[int(name)]
        else:
            value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _leaves(section: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = f"{prefix}{name}"
        if value and isinstance(value, list) and key in (TRAIN, VALIDATION):
            yield from _leaves(dict(enumerate(value)), f"{key}.")
        elif value and isinstance(value, Mapping):
            yield from _leaves(value, f"{key}.")
        else:
            yield key, value


def _parse_overrides(overrides: Sequence[str]) -> Any:
    for override in overrides:
        if "=" not in override:
            raise UserError(f"Cannot read the override {override}. Write key=value.")
        key, _, value = override.partition("=")
        check_aliases(value, f"The override of {key}")
    try:
        return OmegaConf.to_container(OmegaConf.from_dotlist([override.lstrip("+") for override in overrides]))
    except (TypeError, ValueError) as error:  # such as a key within a list that an earlier override has given
        raise UserError(f"Cannot read the overrides ({first_line(error)}). A list's entries have numbers.") from error


def _with_overrides(sections: dict[str, Any], changes: dict[str, Any]) -> Any:
    """Merge the overrides into a recipe. Those that reach into a list of data sets name a set by its position."""
    for section in (TRAIN, VALIDATION):
        entries, edits = look_up(sections, section), look_up(changes, section)
        is_replaced = look_up(changes, f"data.{_OVERRIDE}") or look_up(changes, f"{section}.{_OVERRIDE}")
        if entries and isinstance(entries, list) and isinstance(edits, dict) and not is_replaced:
            changes["data"][section.removeprefix("data.")] = _edited_list(section, entries, edits)
    return _merge(sections, changes)


def _edited_list(section: str, entries: list[Any], edits: Mapping[Any, Any]) -> list[Any]:
    edited = {str(index): entry for index, entry in enumerate(entries)}
    for position, changes in edits.items():
        if str(position) not in edited:
            raise UserError(
                f"Cannot set {section}.{position}, because {section} is a list. Name a set by its position, from "
                f"{section}.0 to {section}.{len(entries) - 1}, or replace the list, as in "
                f"'{section}=[{{data_path: rows.jsonl}}]'."
            )
        edited[str(position)] = _merge(edited[str(position)], changes)
    return list(edited.values())


def _load_with_parents(path: Path, children: tuple[Path, ...] = ()) -> dict[str, Any]:
    """Load a file, merged over the files in its `defaults`. `children` is the chain of files that has led to it."""
    description = f"{path}, which {children[-1].name} names in defaults" if children else path
    if path.resolve() in children:
        raise UserError(f"{description}, inherits from itself.")
    try:
        content = path.read_bytes()
        check_aliases(content, str(path))
        values = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        cause = _on_one_line(error) if isinstance(error, yaml.YAMLError) else first_line(error)
        raise UserError(f"Cannot read {description} ({cause}).") from error
    if not isinstance(values, dict):
        raise UserError(f"{description} must be a YAML mapping of sections, such as policy: and data:.")

    parents = values.pop("defaults", None) or []
    if not isinstance(parents, list):
        parents = [parents]
    inherited: dict[str, Any] = {}
    for parent in parents:
        inherited = _merge(inherited, _load_with_parents(path.parent / str(parent), (*children, path.resolve())))
    return _merge(inherited, values)


def _merge(base: Any, changes: Any) -> Any:
    """Merge sections key by key. Any other value in `changes` replaces the one in `base`."""
    if not isinstance(changes, dict):
        return changes
    replaces_base = _as_bool(_OVERRIDE, changes.get(_OVERRIDE) or False)
    kept = base if isinstance(base, dict) and not replaces_base else {}
    return kept | {name: _merge(kept.get(name), value) for name, value in changes.items() if name != _OVERRIDE}


def _value_for_rules(key: str, with_variables: Any, current: Any) -> Any:
    """Combine the two resolved forms of a value into the one that rules read.

    A switch always becomes a bool, and a variable that holds a number becomes that number. Any other variable stays an
    interpolation.
    """
    if isinstance(with_variables, dict):
        return {
            name: _value_for_rules(f"{key}.{name}".lstrip("."), child, current[name])
            for name, child in with_variables.items()
        }
    if isinstance(with_variables, list):
        return [_value_for_rules(key, *pair) for pair in zip(with_variables, current, strict=True)]

    name = key.rpartition(".")[2]
    if current is None:
        return False if name == "enabled" else None
    if name in _SWITCHES or (isinstance(current, str) and current.lower() in ("true", "false")):
        return _as_bool(key, current)
    if not (has_variable(with_variables) or is_computed(with_variables)):
        return with_variables
    if not isinstance(current, str):
        return current
    if _NUMBER.fullmatch(current):
        return int(current) if current.lstrip("+-").isdigit() else float(current)
    if is_computed(with_variables):
        raise UserError(f"{key} has arithmetic on an environment variable that is no number. Give it a value.")
    return with_variables


def _as_bool(key: str, value: Any) -> bool:
    """Parse a switch as our config does: 0, "false", "no" and "off" are all false."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UserError(f"{key} is a switch. Set it, or the variable that it names, to true or false.") from None


def _on_one_line(error: Exception) -> str:
    return " ".join(str(error).split())
