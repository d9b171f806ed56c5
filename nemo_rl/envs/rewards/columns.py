"""Finding a row's column for the rewards `code` and `judge`. Case and surrounding spaces do not matter."""

from collections.abc import Collection, Mapping
from typing import Any


def column_name(names: Collection[str], wanted: str) -> str | None:
    """Return the row's spelling of a column's name. An exact match comes first."""
    if wanted in names:
        return wanted
    return next((name for name in names if name.strip().lower() == wanted.strip().lower()), None)


def column_value(columns: Mapping[str, Any], wanted: str) -> Any:
    """Return the value of a column, or None if the row lacks it."""
    name = column_name(columns, wanted)
    return None if name is None else columns[name]
