"""Making imports quicker, and keeping libraries from optional packages that merely happen to be installed."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


def hide(package: str) -> None:
    """Unless it has been imported already."""
    modules: dict[str, Any] = sys.modules
    modules.setdefault(package, None)  # Python's mark for a module that cannot be imported


def reveal(package: str) -> None:
    if sys.modules.get(package) is None:
        sys.modules.pop(package, None)


def hide_unneeded() -> None:
    """transformers 5.25 imports these, which takes seconds and prints warnings. Whatever needs one reveals it."""
    hide("torchao")
    hide("fla")


@contextmanager
def heavy_imports() -> Iterator[None]:
    """Searching the growing heap for garbage takes a quarter of the time that torch and transformers need to load."""
    modules, enabled = len(sys.modules), gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        if enabled:
            gc.enable()
