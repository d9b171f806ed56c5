"""Refusing a small config that would expand to a huge or an endless one, before anything expands it.

YAML aliases and `${...}` interpolations can each repeat a value exponentially often, or refer to themselves. Both our
configs and imported recipes are checked.
"""

import re
from dataclasses import dataclass
from typing import Any

import yaml

from nemo_rl.errors import UserError

MAX_DEPTH = 32
MAX_REPEATED_VALUES = 5_000  # the values that aliases, or interpolations, may add to those that are written out
# An interpolation that refers to another key. The groups are the leading dots of a relative reference, and the key.
_REFERENCE = re.compile(r"(?<!\\)\$\{(?:\s*|oc\.select:\s*)(\.*)([\w.\[\]-]+)\s*[,}]")

type _KeyPath = tuple[str, ...]


@dataclass
class _Node:
    """A YAML value, measured as if its aliases were expanded."""

    anchor: str | None
    size: int = 1  # the number of values in it, counting itself
    depth: int = 1  # its levels of nesting; 0 for a scalar


def check_aliases(text: str | bytes, name: str) -> None:
    """Refuse YAML that has an alias inside its own anchor, repeats too much through aliases, or is nested too deeply.

    Raises:
        UserError: The YAML is refused. The message gives `name` and the line.
        yaml.YAMLError: The text is not YAML.
    """
    open_nodes = [_Node(None, depth=0)]  # the document, and the collections that have begun and not yet ended
    node_by_anchor: dict[str | None, _Node] = {}
    repeated = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        assert event.start_mark is not None
        where = f"{name}, line {event.start_mark.line + 1}"
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append(_Node(event.anchor))
            finished = _Node(None, size=0, depth=0)  # nothing has ended, but the depth is checked below
        elif isinstance(event, yaml.CollectionEndEvent):
            finished = open_nodes.pop()
        elif isinstance(event, yaml.ScalarEvent):
            finished = _Node(event.anchor, depth=0)
        elif isinstance(event, yaml.AliasEvent):
            if any(node.anchor == event.anchor for node in open_nodes):
                raise UserError(f"{where}: the alias *{event.anchor} stands inside the value that it names. Remove it.")
            finished = node_by_anchor.get(event.anchor, _Node(None))
            repeated += finished.size
        else:
            continue
        node_by_anchor[finished.anchor] = finished
        parent = open_nodes[-1]
        parent.size += finished.size
        parent.depth = max(parent.depth, finished.depth + 1)
        if repeated > MAX_REPEATED_VALUES:
            raise UserError(f"{where}: aliases repeat over {MAX_REPEATED_VALUES:,} values. Nest fewer of them.")
        if len(open_nodes) + finished.depth > MAX_DEPTH:
            raise UserError(f"{where} is nested over {MAX_DEPTH} levels deep. Flatten it.")


def check_interpolations(config: Any) -> None:
    """Raise UserError if the `${...}` references in unresolved dicts and lists form a cycle, or repeat too much."""
    repeated = 0

    def visit(path: _KeyPath, value: Any, referrers: tuple[_KeyPath, ...]) -> None:
        """`referrers` is the chain of keys whose references have led to this value."""
        nonlocal repeated
        if referrers:
            repeated += 1
        if repeated > MAX_REPEATED_VALUES:
            raise UserError(
                f"{'.'.join(referrers[0])}: interpolations repeat over {MAX_REPEATED_VALUES:,} values. Nest fewer."
            )
        if path in referrers or len(referrers) > MAX_DEPTH:
            raise UserError(f"{'.'.join(path)}: its interpolation leads in a circle or too far. Give it a value.")
        for key, child in _children(value).items():
            visit((*path, key), child, referrers)
        if isinstance(value, str):
            for dots, key in _REFERENCE.findall(value):
                start = path[: -len(dots)] if dots else ()
                target_path, target = _look_up(config, (*start, *re.findall(r"[\w-]+", key)))
                visit(target_path, target, (*referrers, path))

    visit((), config, ())


def _children(value: Any) -> dict[str, Any]:
    """The entries of a dict or the elements of a list, by key or index."""
    if isinstance(value, dict):
        return {str(key): child for key, child in value.items()}
    if isinstance(value, list):
        return {str(index): child for index, child in enumerate(value)}
    return {}


def _look_up(config: Any, path: _KeyPath) -> tuple[_KeyPath, Any]:
    """Return `path` and its value. If the path leads through another interpolation, return that one's path and text."""
    value = config
    for length, key in enumerate(path):
        if isinstance(value, str):
            return path[:length], value
        value = _children(value).get(key)
    return path, value
