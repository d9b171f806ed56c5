"""The base of every config section, and helpers that flatten a config to dotted keys or write it as YAML."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import yaml
from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator

# In a config, this stands in for rows or a function that the caller of `nemo_rl.train` gave as an object.
FROM_PYTHON = "<python>"


class Section(BaseModel):
    """A section of a config. It is immutable, and refuses unknown keys and numbers that are not finite."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a bool for a key that is not boolean. pydantic would read true as the number 1."""
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (bool, bool | None):
            raise ValueError("this key is not a switch; give it a value")
        return value

    @field_validator("*")
    @classmethod
    def _can_be_stored(cls, value: Any) -> Any:
        """Refuse a free-form dict, such as an optimizer's kwargs, that a checkpoint could not store as JSON."""
        for key, item in value.items() if isinstance(value, dict) else ():
            try:
                json.dumps(item, allow_nan=False)
            except (TypeError, ValueError):
                raise ValueError(
                    f"{key}={item} cannot be stored; give a finite number, text, or a list of those"
                ) from None
        return value


def dotted(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested sections into pairs of a dotted key and its value."""
    for key, value in values.items():
        yield from dotted(value, f"{prefix}{key}.") if isinstance(value, Mapping) else [(f"{prefix}{key}", value)]


def key_prefixes(key: str) -> list[str]:
    """The sections that a dotted key lies in, and then the key itself: `a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = key.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def as_yaml(configs: Iterable[Mapping[str, Any]]) -> str:
    """Write configs as YAML, from which any YAML reader, and --config, reads the same values back."""
    return yaml.dump_all(map(dict, configs), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        """Quote any text that a YAML reader might take for another type.

        Readers disagree on what is a number: OmegaConf reads 1e5 as a number, and PyYAML reads it as text.
        """
        is_plain = re.fullmatch(r"[A-Za-z/~_][ -~]*", text) and "${" not in text
        return self.represent_scalar(self.DEFAULT_SCALAR_TAG, text, None if is_plain else '"')

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Text that looks like an interpolation is written with the tag !!str, which --config takes literally."""
        return None if kind is yaml.ScalarNode and "${" in value else super().resolve(kind, value, implicit)


_Dumper.add_representer(str, _Dumper.represent_text)
