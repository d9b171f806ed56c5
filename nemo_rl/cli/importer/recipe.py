"""Reading a recipe, with the files that it inherits from and its interpolations."""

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
from nemo_rl.base.config_limits import check_aliases
from nemo_rl.cli.importer.interpolations import has_variable, is_computed, with_current_values, with_variables
from nemo_rl.errors import UserError, first_line

_REPLACES = "_override_"  # in a section that takes nothing from the files before it
# The keys that rules test for being on. Other switches are carried over, and our config reads them in the same way.
_SWITCHES = (
    *("enabled", "add_bos", "add_eos", "extract_answer", "match_all_linear", "sequence_parallel", "higher_is_better"),
    *("normalize_rewards", "use_leave_one_out_baseline", "use_dynamic_sampling", "val_at_start", "val_at_end"),
    *("force_on_policy_ratio", "use_importance_sampling_correction", "use_on_policy_kl_approximation"),
    "zero_outside_topk",
)
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Recipe:
    """Three views of the same keys. They differ only where a value comes from an environment variable."""

    path: Path
    sections: dict[str, Any]  # what rules read: a variable's number or switch, but never its text
    written: dict[str, Any]  # with the variables as interpolations
    current: dict[str, Any]  # with their values, which must not be written or printed

    @classmethod
    def open(cls, name: str, overrides: Sequence[str] = ()) -> Self:
        path = Path(name).expanduser()
        if odd := [override for override in overrides if "=" not in override]:
            raise UserError(f"Cannot read the override {odd[0]}. Write key=value.")
        try:
            for key, _, value in (override.partition("=") for override in overrides):
                check_aliases(value, f"The override of {key}")
            changes = OmegaConf.from_dotlist([override.lstrip("+") for override in overrides])
            merged = _merged(_inherited(path, ()), OmegaConf.to_container(changes))
            written = with_variables(merged)
        except (OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(f"Cannot resolve {name}: {' '.join(str(error).split())}") from error
        try:
            current = with_current_values(merged)
        except OmegaConfBaseException as error:  # its message may quote the variable's text
            raise UserError(
                f"Cannot resolve {error.full_key} in {name} with the value of its environment variable. Change the "
                "variable, or give the key a value."
            ) from None
        return cls(path, _for_rules("", written, current), written, current)

    @cached_property
    def algorithm(self) -> str:
        if len(found := [name for name in ALGORITHMS if self.sections.get(name)]) != 1:
            raise UserError(
                f"{self.path} must have one of the sections {', '.join(ALGORITHMS)}, but has "
                f"{' and '.join(found) or 'none'}."
            )
        return found[0]

    def get(self, key: str, default: Any = None) -> Any:
        value = look_up(self.sections, key)
        return default if value is None else value

    def leaves(self) -> Iterator[tuple[str, Any]]:
        def flat(section: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
            for name, value in section.items():
                is_section = value and isinstance(value, Mapping)
                yield from flat(value, f"{prefix}{name}.") if is_section else [(f"{prefix}{name}", value)]

        return flat(self.sections, "")

    def find(self, name: str) -> Path | None:
        """A file that it names. Its paths start at the root of NeMo RL's repository, which is above the recipe."""
        places = (folder / Path(name).expanduser() for folder in (Path.cwd(), *self.path.resolve().parents))
        return next((place for place in places if place.exists()), None)


def look_up(sections: Mapping[str, Any], key: str) -> Any:
    value: Any = sections
    for name in key.split("."):
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def _for_rules(key: str, written: Any, current: Any) -> Any:
    """The value that rules read. A switch is always a bool, and a number in a variable is a number."""
    if isinstance(written, dict):
        return {name: _for_rules(f"{key}.{name}".lstrip("."), written[name], current[name]) for name in written}
    if isinstance(written, list):
        return [_for_rules(key, *pair) for pair in zip(written, current, strict=True)]
    name = key.rpartition(".")[2]
    if current is None:
        return False if name == "enabled" else None
    if name in _SWITCHES or (isinstance(current, str) and current.lower() in ("true", "false")):
        return _as_switch(key, current)
    if not (has_variable(written) or is_computed(written)):
        return written
    if not isinstance(current, str):
        return current
    if _NUMBER.fullmatch(current):
        return int(current) if current.lstrip("+-").isdigit() else float(current)
    if is_computed(written):
        raise UserError(f"{key} has arithmetic on an environment variable that is no number. Give it a value.")
    return written


def _as_switch(key: str, value: Any) -> bool:
    """As our own config reads it: 0, "false", "no" and "off" are all off."""
    try:
        return TypeAdapter(bool).validate_python(value)
    except ValidationError:
        raise UserError(f"{key} is a switch. Set it, or the variable that it names, to true or false.") from None


def _inherited(path: Path, heirs: tuple[Path, ...]) -> dict[str, Any]:
    named = f"{path}, which {heirs[-1].name} names in defaults" if heirs else path
    if path.resolve() in heirs:
        raise UserError(f"{named}, inherits from itself.")
    try:
        check_aliases(content := path.read_bytes(), str(path))
        values = OmegaConf.to_container(OmegaConf.load(io.BytesIO(content)))
    except (OSError, yaml.YAMLError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
        raise UserError(f"Cannot read {named} ({cause}).") from error
    if not isinstance(values, dict):
        raise UserError(f"{named} must be a YAML mapping of sections, such as policy: and data:.")
    parents, whole = values.pop("defaults", None) or [], dict[str, Any]()
    for parent in parents if isinstance(parents, list) else [parents]:
        whole = _merged(whole, _inherited(path.parent / str(parent), (*heirs, path.resolve())))
    return _merged(whole, values)


def _merged(base: Any, changes: Any) -> Any:
    if not isinstance(changes, dict):
        return changes
    replaces = _as_switch(_REPLACES, changes.get(_REPLACES) or False)
    kept = base if isinstance(base, dict) and not replaces else {}
    return kept | {name: _merged(kept.get(name), value) for name, value in changes.items() if name != _REPLACES}
