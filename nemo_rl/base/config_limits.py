"""Refusing a small config that stands for a huge or an endless one, before anything expands it."""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from nemo_rl.errors import UserError

MAX_DEPTH = 32
MAX_REPEATED_VALUES = 5_000  # that aliases, or interpolations, add to those that are written out
_REFERENCE = re.compile(r"(?<!\\)\$\{(?:\s*|oc\.select:\s*)(\.*)([\w.\[\]-]+)\s*[,}]")

type _Path = tuple[str, ...]


@dataclass
class _Collection:
    anchor: str | None
    size: int = 1  # in values, with its aliases expanded
    depth: int = 1


def check_aliases(text: str | bytes, name: str) -> None:
    """Refuse YAML that has an alias inside its own anchor, repeats too much through aliases, or is nested too deeply.

    Raises:
        UserError: It names `name` and the line.
        yaml.YAMLError: The text is not YAML.
    """
    opened, repeated = [_Collection(None, depth=0)], 0
    anchors: dict[str | None, _Collection] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark is not None
        where = f"{name}, line {event.start_mark.line + 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(_Collection(event.anchor))
            finished = _Collection(None, size=0, depth=0)
        elif isinstance(event, yaml.CollectionEndEvent):
            finished = opened.pop()
        elif isinstance(event, yaml.ScalarEvent):
            finished = _Collection(event.anchor, depth=0)
        elif isinstance(event, yaml.AliasEvent):
            if any(collection.anchor == event.anchor for collection in opened):
                raise UserError(f"{where}: the alias *{event.anchor} stands inside the value that it names. Remove it.")
            finished = anchors.get(event.anchor, _Collection(None))
            repeated += finished.size
        else:
            continue
        anchors[finished.anchor] = finished
        opened[-1].size += finished.size
        opened[-1].depth = max(opened[-1].depth, finished.depth + 1)
        if repeated > MAX_REPEATED_VALUES:
            raise UserError(f"{where}: aliases repeat over {MAX_REPEATED_VALUES:,} values. Nest fewer of them.")
        if len(opened) + finished.depth > MAX_DEPTH:
            raise UserError(f"{where} is nested over {MAX_DEPTH} levels deep. Flatten it.")


def check_interpolations(config: Any) -> None:
    """Refuse `${...}` references that go round in a circle or repeat too much. `config` is plain and unresolved."""
    repeated = 0

    def visit(path: _Path, value: Any, followed: tuple[_Path, ...]) -> None:
        """`followed` are the places of the references that have led here."""
        nonlocal repeated
        repeated += bool(followed)
        if repeated > MAX_REPEATED_VALUES:
            raise UserError(
                f"{'.'.join(followed[0])}: interpolations repeat over {MAX_REPEATED_VALUES:,} values. Nest fewer."
            )
        if path in followed or len(followed) > MAX_DEPTH:
            raise UserError(f"{'.'.join(path)}: its interpolation leads in a circle or too far. Give it a value.")
        for key, child in _children(value).items():
            visit((*path, key), child, followed)
        for dots, key in _REFERENCE.findall(value) if isinstance(value, str) else ():
            start = path[: -len(dots)] if dots else ()
            visit(*_look_up(config, (*start, *re.findall(r"[\w-]+", key))), (*followed, path))

    visit((), config, ())


def _children(value: Any) -> dict[str, Any]:
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {str(key): child for key, child in items}


def _look_up(config: Any, path: _Path) -> tuple[_Path, Any]:
    """The value at `path` and its place. Where the path leads through another interpolation, that one."""
    value = config
    for count, key in enumerate(path):
        if isinstance(value, str):
            return path[:count], value
        value = _children(value).get(key)
    return path, value
