"""Keeping other libraries from importing optional packages that merely happen to be installed.

transformers 5.25 imports torchao and fla whenever they are installed, which takes seconds and prints warnings, and it
has no setting to prevent this. A hidden package looks as if it were not installed. Our code calls `reveal` before
it imports such a package.
"""

import sys
from typing import Any

UNNEEDED_BY_TRANSFORMERS = ("torchao", "fla")


def hide(package: str) -> None:
    """Make importing a package fail, unless it has been imported already."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(package, None)  # None is Python's mark for a module that cannot be imported


def reveal(package: str) -> None:
    """Undo `hide`."""
    if sys.modules.get(package) is None:
        sys.modules.pop(package, None)


def hide_unneeded() -> None:
    """Hide the packages that transformers would import for nothing. Call this before importing transformers."""
    for package in UNNEEDED_BY_TRANSFORMERS:
        hide(package)
