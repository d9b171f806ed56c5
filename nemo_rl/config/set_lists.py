"""Composing `data.train` and `data.validation` where they are lists of sets.

Hydra cannot put a list in the place of a section, nor find an entry by its name. So the lists, and the overrides of
their entries, are taken out before Hydra composes the rest, and are put back afterwards.
"""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from hydra.core.override_parser.types import Override
from omegaconf import DictConfig, OmegaConf, open_dict
from pydantic import ValidationError

from nemo_rl.base.section import dotted, key_prefixes
from nemo_rl.data.config import SourceConfig
from nemo_rl.data.sets import TRAIN, VALIDATION
from nemo_rl.errors import UserError

_KEYS_THAT_NAME_A_SET = ("name", "data_path", "dataset_name")


class SetLists:
    """The lists of sets in a user's settings. The constructor removes them from `user_file`.

    Attributes:
        other_overrides: The overrides that are left for Hydra.
    """

    def __init__(self, user_file: DictConfig, overrides: Sequence[Override]) -> None:
        self._lists: dict[str, list[Any]] = {}  # by section
        self._edits: list[Override] = []  # the overrides of keys within the lists
        self.other_overrides: list[Override] = []

        values: Any = OmegaConf.to_container(user_file)
        for section in (TRAIN, VALIDATION):
            name = section.removeprefix("data.")
            if isinstance(values.get("data"), dict) and isinstance(values["data"].get(name), list):
                self._lists[section] = values["data"][name]
                del user_file["data"][name]
        for override in overrides:
            self._sort(override)

    def put_back(self, composed: DictConfig) -> None:
        """Set the lists in the config that Hydra has composed, and apply the overrides of their entries."""
        for section, entries in self._lists.items():
            OmegaConf.update(composed, section, entries, merge=False, force_add=True)
        names = {section: _names(composed, section) for section in self._lists}
        for override in self._edits:
            section = ".".join(override.key_or_group.split(".")[:2])
            key_in_list = override.key_or_group.removeprefix(f"{section}.")
            found = _find_entry(names[section], key_in_list)
            if found is None:
                new_name, _, key = key_in_list.partition(".")
                if not override.is_add() or new_name.isdecimal():
                    raise _no_such_set(names[section], section, key_in_list)
                found = len(names[section]), key
                OmegaConf.select(composed, section).append({"name": new_name})
                names[section].append(new_name)
            index, key = found
            dotted_key = f"{section}.{index}.{key}".rstrip(".")
            if override.is_delete():
                parent_key, _, last_part = dotted_key.rpartition(".")
                parent = OmegaConf.select(composed, parent_key)
                if key and last_part not in (parent or ()):
                    raise UserError(f"Cannot remove {override.key_or_group}, which is not set.")
                with open_dict(composed):  # Hydra forbids removing keys
                    del parent[last_part if key else index]
            elif key or isinstance(override.value(), dict):
                OmegaConf.update(composed, dotted_key, override.value(), force_add=True)
            else:
                raise UserError(f"{override.key_or_group} is a set. Set its keys, as in {override.key_or_group}.name.")
            if key in ("", *_KEYS_THAT_NAME_A_SET):
                names[section] = _names(composed, section)

    def _sort(self, override: Override) -> None:
        key = override.key_or_group
        if key in (TRAIN, VALIDATION):
            self._edits = [edit for edit in self._edits if not edit.key_or_group.startswith(f"{key}.")]
            self._lists.pop(key, None)
            if not override.is_delete() and isinstance(entries := override.value(), list):
                self._lists[key] = entries
                return
        is_edit = key.startswith(tuple(f"{section}." for section in self._lists))
        (self._edits if is_edit else self.other_overrides).append(override)


def name_sets(composed: DictConfig, section: str, sources: Mapping[str, Mapping[str, Any]]) -> None:
    """Make `section` a list that has a set for each name of `sources`, with the keys that `sources` gives it.

    A list in the config keeps its sets, and those of the same names keep their other keys. Otherwise the section's keys
    apply to each set, and a subsection such as `data.train.math` applies to the set of that name.
    """
    configured: Any = OmegaConf.to_container(OmegaConf.select(composed, section, default=OmegaConf.create()))
    if isinstance(configured, list):
        entries = {_name_of(entry) or index: entry for index, entry in enumerate(configured)}
        if len(entries) < len(configured):
            raise UserError(f"Two sets of {section} have the same name.")
    else:
        values = dict(dotted(configured))
        keys_by_set: dict[str, dict[str, Any]] = {name: {} for name in sources}
        for key in list(values):
            owners = [name for name in key_prefixes(key)[:-1] if name in sources]
            if owners:
                keys_by_set[owners[-1]][key.removeprefix(f"{owners[-1]}.")] = values.pop(key)
            elif "." in key and not key.startswith("env."):
                raise UserError(f"Cannot set {section}.{key}: the sets are called {', '.join(sources):.300}.")
        entries = {name: _nested(values | keys_by_set[name]) for name in sources}
    for name, source in sources.items():
        entries[name] = {**entries.get(name, {}), **source, "name": name}
    OmegaConf.update(composed, section, list(entries.values()), merge=False, force_add=True)


def _nested(values: Mapping[str, Any]) -> Any:
    sections = OmegaConf.create()
    for key, value in values.items():
        OmegaConf.update(sections, key, value, merge=False)
    return OmegaConf.to_container(sections)


def _names(composed: DictConfig, section: str) -> list[str]:
    entries: Any = OmegaConf.to_container(OmegaConf.select(composed, section))
    return [_name_of(entry) for entry in entries]


def _find_entry(names: Sequence[str], key: str) -> tuple[int, str] | None:
    """For a key such as `math.weight` or `0.weight`, the index of its set and the key within that set.

    A name may have dots, so the longest that fits is taken. None if no set has that name or index.
    """
    for label in reversed(key_prefixes(key)):
        if label in names:
            return names.index(label), key[len(label) + 1 :]
        if label.isdecimal() and int(label) < len(names):
            return int(label), key[len(label) + 1 :]
    return None


def _no_such_set(names: Sequence[str], section: str, key: str) -> UserError:
    labels = ", ".join(name or str(index) for index, name in enumerate(names))
    return UserError(
        f"Cannot set {section}.{key}: {section} is a list of the sets {labels or '(none)':.300}, and has none called "
        f"{key.partition('.')[0]}. Change a set with {section}.NAME.KEY=VALUE, add one with "
        f"+{section}.NAME.data_path=FILE, or replace the list with '{section}=[{{data_path: FILE}}]'."
    )


def _name_of(entry: Any) -> str:
    """The name that an entry of a list will have, or empty text if it is not valid."""
    if isinstance(entry, dict):
        with suppress(ValidationError):
            source = SourceConfig(**{key: entry.get(key) for key in _KEYS_THAT_NAME_A_SET})
            return source.name or source.default_name
    return ""
