"""The state of a process that tests commonly set for the program, such as `sys.stdin` or the working folder.

Each call of the program carries what the tests have changed since the last one.
"""

import builtins
import os
import sys
from typing import Any

# What the tests may replace, by the name that `unittest.mock.patch` takes. The program gets a proxy of the replacement.
REPLACEABLE = {
    "sys.stdin": (sys, "stdin"),
    "builtins.input": (builtins, "input"),
    "builtins.print": (builtins, "print"),
    "builtins.open": (builtins, "open"),
}
# Tests that have none of these words change nothing of the state, and are spared the time that watching it takes.
WORDS = ("stdin", "argv", "environ", "chdir", "builtins")
_ORIGINALS = {name: getattr(*place) for name, place in REPLACEABLE.items()}


class Watcher:
    """Finds, in the tester, what the tests have changed."""

    def __init__(self) -> None:
        self._last_state = _state()

    def changes(self) -> tuple[tuple[str, Any], ...] | None:
        """Return the name and the value of each thing that has changed since the last call. None if nothing has."""
        state, last_state = _state(), self._last_state
        self._last_state = state
        return tuple((name, value) for name, value in state.items() if value != last_state[name]) or None


def apply(changes: tuple[tuple[str, Any], ...]) -> None:
    """Make, in the program's process, the changes that a `Watcher` has found."""
    for name, value in changes:
        if name in REPLACEABLE:
            owner, attribute = REPLACEABLE[name]
            setattr(owner, attribute, _ORIGINALS[name] if value is None else value)
        elif name == "sys.argv":
            sys.argv = list(value)
        elif name == "os.environ":
            os.environ.clear()
            os.environ.update(value)
        elif value:
            os.chdir(value)


def _state() -> dict[str, Any]:
    state: dict[str, Any] = {"sys.argv": tuple(sys.argv), "os.environ": tuple(os.environ.items())}
    try:
        state["folder"] = os.getcwd()
    except FileNotFoundError:  # a test has deleted it
        state["folder"] = None
    for name, (owner, attribute) in REPLACEABLE.items():
        value = getattr(owner, attribute)
        state[name] = None if value is _ORIGINALS[name] else value
    return state
