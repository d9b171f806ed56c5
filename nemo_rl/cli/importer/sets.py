"""The data sets that a recipe describes, and the name and the place that each gets in our config.

`data.train` and `data.validation` are each one set or a list of sets, and `data.default` fills in the keys that a set
lacks. DPO and reward models may name their validation sets in `data.val_data_paths` instead.

A training set and a validation set with the same settings stay two plain sections. In all other cases both sections
become lists. Their sets get distinct names, because here a validation set inherits the settings of the training set of
the same name, and in NeMo RL it inherits nothing.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import Any, Self

from pydantic import ValidationError

from nemo_rl.base.secrets import redacted
from nemo_rl.cli.importer.dataset_kinds import COLUMN_KEYS, COLUMN_KEYS_BY_KIND, FILE_DATASETS
from nemo_rl.cli.importer.interpolations import has_variable
from nemo_rl.data.config import SourceConfig
from nemo_rl.data.sets import KNOWN_DATA_SETS, TRAIN, VALIDATION
from nemo_rl.errors import UserError

NAMED_PATHS = "data.val_data_paths"

# The keys whose values may be written once, in our `data` section, if all sets agree on them.
_COMMON_KEYS = ("chosen_key", "rejected_key", "system_key", "prompt_file", "system_prompt_file", "max_input_seq_length")
_MAX_NAME_LENGTH = 56  # leaves room for a number


@dataclass(frozen=True)
class RecipeSet:
    """One data set of a recipe.

    Attributes:
        section: Where the recipe has it, such as `data.train` or `data.validation.0`.
        our_list: `data.train` or `data.validation`.
        stated: The keys that the set has itself. They overrule `data.default`, even with a null.
        inherited: The keys that it takes from `data.default`.
        label: Its name in `data.val_data_paths`, if it is from there.
        name: Its name in our config. None if it is not written as an entry of a list.
    """

    section: str
    our_list: str
    stated: Mapping[str, Any]
    inherited: Mapping[str, Any]
    label: str | None = None
    name: str | None = None

    @property
    def our_section(self) -> str:
        """What the dotted keys of its settings begin with, such as `data.train.math`."""
        return f"{self.our_list}.{self.name}" if self.name else self.our_list

    @property
    def is_training(self) -> bool:
        return self.our_list == TRAIN

    @property
    def kind(self) -> str:
        """NeMo RL's name for the built-in data set, or for the class that reads `data_path`, in lower case."""
        return str(self.get("dataset_name") or "ResponseDataset").lower()

    @property
    def has_source(self) -> bool:
        return bool(self.get("dataset_name") or self.get("data_path"))

    def get(self, key: str) -> Any:
        """The value that the set has or inherits for a key, or else None."""
        value = self.stated.get(key, self.inherited.get(key))
        if key == "system_key" and self.kind == "squad":
            return value or "context"  # NeMo RL makes SQuAD's passage the system message
        return value


@dataclass(frozen=True)
class RecipeSets:
    """All data sets of a recipe, in the recipe's order."""

    members: Sequence[RecipeSet]

    @classmethod
    def read(cls, data: Any, has_pairs: bool) -> Self:
        """Find the sets in a recipe's `data` section. `has_pairs` says whether its algorithm trains on preferences."""
        data = _as_mapping(data)
        paths = _as_mapping(data.get("val_data_paths")) if has_pairs else {}
        has_lists = bool(paths) or any(isinstance(data.get(key), list) and data[key] for key in ("train", "validation"))
        members = list(_sets_in(data, TRAIN, has_lists))
        if paths:
            for label, path in paths.items():
                stated = {"dataset_name": "PreferenceDataset", "data_path": path}
                members.append(RecipeSet(f"{NAMED_PATHS}.{label}", VALIDATION, stated, {}, label=str(label)))
        else:
            members += _sets_in(data, VALIDATION, has_lists)
        unnamed = cls(members)
        return cls(_with_names(members)) if has_lists or unnamed.differing_keys else unnamed

    @property
    def are_lists(self) -> bool:
        """Whether our config gets lists of named sets."""
        return any(member.name for member in self.members)

    @property
    def training(self) -> list[RecipeSet]:
        return [member for member in self.members if member.is_training]

    @cached_property
    def validated_on(self) -> list[RecipeSet]:
        """The validation sets, and the training sets that hold out rows for validation in our config."""
        validation = [member for member in self.members if not member.is_training]
        if validation and not self.are_lists:
            return validation
        return [member for member in self.training if member.get("split_validation_size")] + validation

    @cached_property
    def by_section(self) -> dict[str, RecipeSet]:
        return {member.section: member for member in self.members}

    @cached_property
    def differing_keys(self) -> set[str]:
        """The keys that could apply to all data, but on which the sets disagree."""
        return {key for key in _COMMON_KEYS if len({repr(member.get(key) or None) for member in self.members}) > 1}

    def check_sources(self) -> None:
        """Raise `UserError` if there is no training set, or if a set does not say where its rows are."""
        sections = [member.section for member in self.members if not member.has_source] if self.training else [TRAIN]
        if sections:
            raise UserError(f"The recipe has no {sections[0]}.dataset_name or .data_path.")

    def with_lists(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Gather settings such as `data.train.math.data_path` into the lists `data.train` and `data.validation`."""
        if not self.are_lists:
            return dict(settings)
        entries = {member.our_section: {"name": member.name} for member in self.members}
        gathered: dict[str, Any] = {}
        for key, value in settings.items():
            section, _, name = key.rpartition(".")
            if section in entries:
                entries[section][name] = value
            else:
                gathered[key] = value
        for member in self.members:
            gathered.setdefault(member.our_list, []).append(entries[member.our_section])
        if any(entry.get("dataset_name") in KNOWN_DATA_SETS for entry in entries.values()):
            gathered.setdefault(VALIDATION, [])  # or else its test split would join the recipe's validation sets
        return gathered


def _as_mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _sets_in(data: Mapping[str, Any], section: str, has_lists: bool) -> Iterator[RecipeSet]:
    """The sets of `data.train` or `data.validation`. The table refuses an entry that is no mapping."""
    value = data.get(section.removeprefix("data."))
    defaults = _as_mapping(data.get("default"))

    def filled(place: str, stated: Mapping[str, Any]) -> RecipeSet:
        member = RecipeSet(place, section, stated, {key: defaults[key] for key in defaults if key not in stated})
        # The defaults of a mixture serve sets of several kinds, and each kind ignores the columns of the others.
        ignored = COLUMN_KEYS.difference(COLUMN_KEYS_BY_KIND.get(member.kind, ())) if has_lists else ()
        return replace(member, inherited={key: defaults[key] for key in member.inherited if key not in ignored})

    if isinstance(value, list):
        for index, stated in enumerate(value):
            if isinstance(stated, Mapping):
                yield filled(f"{section}.{index}", stated)
    elif value and isinstance(value, Mapping) and (member := filled(section, value)).has_source:
        yield member


def _with_names(members: Sequence[RecipeSet]) -> list[RecipeSet]:
    """Name each set. Sets that would share a name take their longer names, and after that a number."""
    choices = [_short_and_long_name(member) for member in members]
    counts = Counter(short for short, _ in choices)
    names: dict[int, str] = {}
    taken: set[str] = set()
    # The names that the recipe has chosen come first, so that they stay as they are.
    for index in sorted(range(len(members)), key=lambda index: members[index].label is None):
        short, long = choices[index]
        name = stem = short if counts[short] == 1 else long
        number = 1
        while name in taken:
            number += 1
            name = f"{stem}_{number}"
        names[index] = name
        taken.add(name)
    return [replace(member, name=names[index]) for index, member in enumerate(members)]


def _short_and_long_name(member: RecipeSet) -> tuple[str, str]:
    """A set's label, file or data set as a name, and the same with its folder, subset and split."""
    if member.label is not None:
        return _as_name(member.label), _as_name(member.label)
    folder, stem = "", _public_text(member.get("dataset_name"))
    if member.kind in FILE_DATASETS:
        path = PurePath(_public_text(member.get("data_path")))
        folder, stem = path.parent.name, re.sub(r"(\.[a-z][a-z0-9]*)+$", "", path.name)
        if not re.search(r"\w", stem):  # a pattern such as math/*.jsonl
            folder, stem = "", folder
    stem = stem or member.our_list.removeprefix("data.")
    return _as_name(stem), _as_name(folder, stem, _public_text(member.get("subset")), _public_text(member.get("split")))


def _public_text(value: Any) -> str:
    """The value, if it is text that may go into a name. A variable, a secret or a URL's credentials may not."""
    if not isinstance(value, str) or has_variable(value) or redacted(value) != value:
        return ""
    return re.sub(r"^\w+://[^/]*|\?.*=.*", "", value)


def _as_name(*parts: str) -> str:
    """Join the parts into a valid name for a set, which needs no quotes in an override."""
    name = "_".join(re.findall(r"[A-Za-z0-9-]+", " ".join(parts)))[:_MAX_NAME_LENGTH]
    try:
        SourceConfig(name=name)
    except ValidationError:  # it is empty or reserved
        return f"set_{name}".rstrip("_")
    return f"set_{name}" if name.isdigit() else name  # in an override, a number would hide the set at that position
