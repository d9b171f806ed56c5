"""Helpers for JSON-like values: the messages, tools and table cells that come from a user's data or from a model.

Where a function takes an `origin`, it says where the value is from, such as "train.jsonl, line 3". Error messages
begin with it. Reward processes import this module, so it must use only the standard library.
"""

import json
import math
from collections.abc import Callable
from decimal import Decimal
from typing import Any

from nemo_rl.errors import UserError

MAX_DEPTH = 64  # levels of lists and objects inside each other


def is_blank(value: Any) -> bool:
    """Whether a value is null, NaN or empty, which is how a table leaves a column out."""
    if isinstance(value, str):
        return not value or value.isspace()
    is_nan = value != value
    return value is None or value == [] or is_nan


def as_text(value: Any) -> str | None:
    """Convert a string or a number to text, and anything else to None. A number never gets an exponent."""
    if isinstance(value, float):
        value = Decimal(repr(value))
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, str | int) else None


def decode_if_json(value: Any, origin: str) -> Any:
    """Decode a string that holds a JSON list or object, as a table's cell may. Return any other value unchanged."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        decoded = json.loads(value)
    except RecursionError:
        raise too_deep(origin) from None
    except ValueError:
        return value
    check_decoded(decoded, value, origin)
    return decoded


def check_decoded(value: Any, source: str, origin: str) -> None:
    """Refuse a decoded JSON value that is nested too deeply or is not valid Unicode.

    `source` is the JSON text that `value` came from. A quick scan of it lets most values skip the slow checks.
    """
    if source.count("[") + source.count("{") > MAX_DEPTH:
        check_depth(value, origin)
    if "\\ud" in source or "\\uD" in source:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeError:
            raise UserError(f"{origin} is not valid Unicode: it has half of a surrogate pair.") from None


def check_depth(value: Any, origin: str) -> None:
    """Refuse a list or dict that is nested more than `MAX_DEPTH` levels deep. This does not recurse."""
    level = [value]
    for _ in range(MAX_DEPTH):
        next_level = []
        for container in level:
            members = container.values() if isinstance(container, dict) else container
            next_level += [member for member in members if isinstance(member, dict | list)]
        if not next_level:
            return
        level = next_level
    raise too_deep(origin)


def too_deep(origin: str) -> UserError:
    """Make the error for a value that is nested more than `MAX_DEPTH` levels deep."""
    return UserError(f"{origin} is nested more than {MAX_DEPTH} levels deep. Flatten or remove the row.")


def has_non_finite_number(value: Any) -> bool:
    """Whether a value has NaN or an infinity at any depth. JSON has neither, although Python's parser reads both."""
    if isinstance(value, dict):
        return any(map(has_non_finite_number, value.values()))
    if isinstance(value, list | tuple):
        return any(map(has_non_finite_number, value))
    return isinstance(value, float) and not math.isfinite(value)


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Copy a JSON-like value, with `change` applied to each string and each key in it."""
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {map_strings(key, change): map_strings(member, change) for key, member in value.items()}
    if isinstance(value, list):
        return [map_strings(member, change) for member in value]
    return value


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """Copy a JSON-like value, leaving out at any depth the keys whose value is null, except those in `keep`."""
    if isinstance(value, dict):
        return {key: without_nulls(member, keep) for key, member in value.items() if member is not None or key in keep}
    if isinstance(value, list):
        return [without_nulls(member, keep) for member in value]
    return value
