"""What can become of a recipe's key, and the rules that most keys need."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nemo_rl.cli.importer.recipe import Recipe


@dataclass(frozen=True)
class Entry:
    key: str
    value: Any
    recipe: Recipe

    @property
    def name(self) -> str:
        return self.key.rpartition(".")[2]

    def beside(self, name: str, default: Any = None) -> Any:
        """The value of another key of its section."""
        return self.recipe.get(f"{self.key.rpartition('.')[0]}.{name}", default)


@dataclass(frozen=True)
class Fate:
    kind: Literal["carried", "translated", "dropped", "refused"]
    values: Mapping[str, Any] = field(default_factory=dict)  # our keys
    why: str = ""
    warning: str = ""  # what must be seen to before a run


type KeyRule = Callable[[Entry], Fate]


def carry(entry: Entry) -> Fate:
    return Fate("carried", {entry.key: entry.value})


def translated(values: Mapping[str, Any], why: str = "") -> Fate:
    return Fate("translated", values, why)


def dropped(why: str) -> Fate:
    return Fate("dropped", why=why)


def refused(why: str) -> Fate:
    return Fate("refused", why=why)


def to(key: str, convert: Callable[[Any], Any] = lambda value: value) -> KeyRule:
    """`{}` in the key stands for the last part of the recipe's."""

    def rule(entry: Entry) -> Fate:
        values = {key.format(entry.name): convert(entry.value)}
        return carry(entry) if values == {entry.key: entry.value} else translated(values)

    return rule


def drop(why: str) -> KeyRule:
    return lambda _: dropped(why)


def only(*values: Any, lacking: str) -> KeyRule:
    """These values are what we do anyway. `lacking` says what any other asks for."""
    return lambda entry: dropped(AS_HERE) if entry.value in (None, *values) else refused(f"{lacking} is not offered")


def same_as(key: str, lacking: str) -> KeyRule:
    return lambda entry: only(entry.recipe.get(key), lacking=lacking)(entry)


def unknown(entry: Entry) -> Fate:
    """Whatever it is, we lack it; so only where it is off do both do the same."""
    if entry.value is None or entry.value is False or entry.value in ({}, [], ""):
        return dropped(OFF)
    return refused("there is no such key here, and it may change what is learned")


AS_HERE, OFF = "what is always done here", "off or unset"
SPEED = "speed, memory or layout only"
