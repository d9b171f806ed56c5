"""Exact, packed RL post-training for language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nemo_rl.errors import UserError
    from nemo_rl.run.api import evaluate, train

__all__ = ["UserError", "evaluate", "train"]


def __getattr__(name: str) -> Any:
    """Nothing is imported until it is used."""
    if name not in __all__:
        raise AttributeError(f"module 'nemo_rl' has no attribute {name!r}")
    return getattr(import_module("nemo_rl.errors" if name == "UserError" else "nemo_rl.run.api"), name)
