"""Checking that a user's function takes the arguments that it will get."""

import inspect
from contextlib import suppress
from typing import Any


def signature_mismatch(function: Any, num_arguments: int) -> str | None:
    """Say why `function` cannot be called with this many positional arguments. None if it can."""
    try:
        with suppress(ValueError):  # some built-in functions have no signature
            inspect.signature(function).bind(*range(num_arguments))
    except TypeError as error:
        return str(error)
    return None
