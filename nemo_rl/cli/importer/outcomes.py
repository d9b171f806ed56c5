"""The building blocks of the importer's rules. A rule maps one `Entry` of a recipe to its `Outcome`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from nemo_rl.cli.importer.recipe import Recipe
from nemo_rl.cli.importer.sets import RecipeSet

# Common reasons for dropping a key, as the report prints them.
ALWAYS_DONE_HERE = "what is always done here"
OFF = "off or unset"
SPEED_ONLY = "speed, memory or layout only"


@dataclass(frozen=True)
class Entry:
    """One key of a recipe."""

    key: str  # with all its sections, such as policy.generation.top_k
    value: Any
    recipe: Recipe

    @property
    def section(self) -> str:
        """The key without its last part."""
        return self.key.rpartition(".")[0]

    @property
    def name(self) -> str:
        """The last part of the key."""
        return self.key.rpartition(".")[2]

    @property
    def model(self) -> str:
        """The top section, such as `policy` or `value`. Only the rules for the keys of a model may ask for it."""
        return self.key.partition(".")[0]

    @property
    def dataset(self) -> RecipeSet:
        """The data set whose key this is. Only the rules for the keys of a set may ask for it."""
        return self.recipe.sets.by_section[self.section]

    def sibling(self, name: str, default: Any = None) -> Any:
        """Return the value of another key in the same section, or `default` if that key is missing or null."""
        return self.recipe.get(f"{self.section}.{name}", default)


@dataclass(frozen=True)
class Outcome:
    """What becomes of one key of a recipe.

    A key is `carried` over as it is, `translated` into other keys or values, `dropped` because it has no effect on
    what is learned or kept, or `refused` because the job would train differently here. One refusal fails the import.
    """

    kind: Literal["carried", "translated", "dropped", "refused"]
    values: Mapping[str, Any] = field(default_factory=dict)  # the settings of our config that it gives, by dotted key
    why: str = ""  # for the report
    warning: str = ""  # something that the user must see to before a run


type Rule = Callable[[Entry], Outcome]


def translated(values: Mapping[str, Any], why: str = "") -> Outcome:
    """The key gives these settings. `values` may be empty, if `why` says what takes the key's place."""
    return Outcome("translated", values, why)


def dropped(why: str) -> Outcome:
    """The key has no effect on what is learned or kept."""
    return Outcome("dropped", why=why)


def refused(why: str) -> Outcome:
    """The key asks for something that would work differently here."""
    return Outcome("refused", why=why)


def carry(entry: Entry) -> Outcome:
    """The rule for a key that our config has too, with the same meaning."""
    return Outcome("carried", {entry.key: entry.value})


def set_to(entry: Entry, value: Any, key: str | None = None) -> Outcome:
    """Set `key`, by default the entry's key, to `value`. This counts as carried over if neither has changed."""
    values = {key or entry.key: value}
    return carry(entry) if values == {entry.key: entry.value} else translated(values)


def unknown_key(entry: Entry) -> Outcome:
    """The rule for a key that no other rule covers. We lack the feature, so it is harmless only if it is off."""
    if entry.value is None or entry.value is False or entry.value in ({}, [], ""):
        return dropped(OFF)
    return refused("there is no such key here, and it may change what is learned")


def move_to(key: str, convert: Callable[[Any], Any] = lambda value: value) -> Rule:
    """Make a rule that gives a key in the section of the entry's model the converted value.

    `{}` in `key` stands for the last part of the recipe's key.
    """
    return lambda entry: set_to(entry, convert(entry.value), f"{entry.model}.{key.format(entry.name)}")


def drop(why: str) -> Rule:
    """Make a rule that always drops its key."""
    return lambda _: dropped(why)


def only(*values: Any, lacking: str) -> Rule:
    """Make a rule that accepts null and `values`, which ask for what is always done here, and refuses all others.

    `lacking` names the feature that any other value asks for.
    """

    def rule(entry: Entry) -> Outcome:
        return dropped(ALWAYS_DONE_HERE) if entry.value in (None, *values) else refused(f"{lacking} is not offered")

    return rule


def same_as(key: str, lacking: str) -> Rule:
    """Make a rule like `only`, whose one accepted value is the value of the recipe's `key`."""
    return lambda entry: only(entry.recipe.get(key), lacking=lacking)(entry)
