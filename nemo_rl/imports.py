"""Keeping libraries from importing optional packages just because they are installed."""

import sys
from typing import Any


def hide(package: str) -> None:
    """Unless it has been imported already."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(package, None)  # Python's mark for a module that cannot be imported


def reveal(package: str) -> None:
    if sys.modules.get(package) is None:
        sys.modules.pop(package, None)


def hide_torchao() -> None:
    """transformers 5.25 imports it, which takes seconds and prints warnings. Only FP8 needs it."""
    hide("torchao")
