"""Reading a recipe, with the files that it inherits from and its interpolations."""

import io
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_rl.config import ALGORITHMS
from nemo_rl.errors import UserError, first_line

_RESOLVERS: dict[str, Any] = {"mul": operator.mul, "div": operator.truediv, "max": max}
_REPLACES = "_override_"  # in a section that takes nothing from the files before it


@dataclass(frozen=True)
class Recipe:
    path: Path
    sections: dict[str, Any]

    @classmethod
    def open(cls, name: str, overrides: Sequence[str] = ()) -> Self:
        path = Path(name).expanduser()
        if odd := [own for own in overrides if "=" not in own]:
            raise UserError(f"Cannot read the override {odd[0]}. Write key=value.")
        for resolver, function in _RESOLVERS.items():
            OmegaConf.register_new_resolver(resolver, function, replace=True)
        try:
            changes = OmegaConf.to_container(OmegaConf.from_dotlist([own.lstrip("+") for own in overrides]))
            merged = OmegaConf.create(_merged(_inherited(path, ()), changes))
            sections: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
        except (OmegaConfBaseException, yaml.YAMLError) as error:
            raise UserError(f"Cannot resolve {name}: {' '.join(str(error).split())}") from error
        return cls(path, sections)

    @cached_property
    def algorithm(self) -> str:
        if len(found := [name for name in ALGORITHMS if self.sections.get(name)]) != 1:
            raise UserError(
                f"{self.path} must have one of the sections {', '.join(ALGORITHMS)}, but has "
                f"{' and '.join(found) or 'none'}."
            )
        return found[0]

    def get(self, key: str, default: Any = None) -> Any:
        value: Any = self.sections
        for name in key.split("."):
            value = value.get(name) if isinstance(value, Mapping) else None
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


def _inherited(path: Path, heirs: tuple[Path, ...]) -> dict[str, Any]:
    named = f"{path}, which {heirs[-1].name} names in defaults" if heirs else path
    if path.resolve() in heirs:
        raise UserError(f"{named}, inherits from itself.")
    try:
        own = OmegaConf.to_container(OmegaConf.load(io.BytesIO(path.read_bytes())))
    except (OSError, yaml.YAMLError, OmegaConfBaseException, RecursionError) as error:
        cause = " ".join(str(error).split()) if isinstance(error, yaml.YAMLError) else first_line(error)
        raise UserError(f"Cannot read {named} ({cause}).") from error
    if not isinstance(own, dict):
        raise UserError(f"{named} must be a YAML mapping of sections, such as policy: and data:.")
    parents, whole = own.pop("defaults", None) or [], dict[str, Any]()
    for parent in parents if isinstance(parents, list) else [parents]:
        whole = _merged(whole, _inherited(path.parent / str(parent), (*heirs, path.resolve())))
    return _merged(whole, own)


def _merged(base: Any, own: Any) -> Any:
    if not isinstance(own, dict):
        return own
    kept = base if isinstance(base, dict) and not own.get(_REPLACES) else {}
    return kept | {name: _merged(kept.get(name), value) for name, value in own.items() if name != _REPLACES}
