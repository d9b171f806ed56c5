"""Rows that the caller of `nemo_rl.train` gives as Python objects."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any

from nemo_rl.data.rows import MAX_DEPTH, MAX_ROW_CHARACTERS, Row, too_deep, too_large
from nemo_rl.errors import UserError

# The rows are cached and sent to the rewards' processes, which know none of the caller's classes.
_PLAIN = (type(None), bool, int, float, bytes, Decimal, date, datetime, time, timedelta)


class MemoryRows:
    def __init__(self, rows: Any, name: str) -> None:
        """`name` is the argument's, for messages."""
        if isinstance(rows, str | bytes | Mapping) or not isinstance(rows, Iterable) or hasattr(rows, "iterrows"):
            raise UserError(
                f"{name}= takes a list of dicts or a datasets.Dataset, not a {type(rows).__name__}. Choose a split of "
                'a DatasetDict, give a DataFrame as to_dict("records"), and name a file in the config.'
            )
        self._is_arrow, self._name = hasattr(rows, "features"), name
        self._rows = rows if hasattr(rows, "__len__") else list(rows)  # they are read more than once

    def __iter__(self) -> Iterator[Row]:
        for number, given in enumerate(self._rows):
            origin = f"{self._name}[{number}]"
            if not isinstance(given, Mapping):
                raise UserError(f"{origin} is a {type(given).__name__}. Each row must be a dict of columns.")
            try:
                columns = {str(name): _plain(value, origin) for name, value in given.items()}
            except UnicodeError:
                raise UserError(f"{origin} is not valid Unicode: it has half of a surrogate pair.") from None
            if (size := len(str(columns))) > MAX_ROW_CHARACTERS:
                raise too_large(origin)
            yield Row(columns, origin, size, self._is_arrow)

    def digest(self) -> str:
        digest = hashlib.sha256()
        for row in self:
            digest.update(repr(row).encode())
        return digest.hexdigest()


def _plain(value: Any, origin: str, depth: int = 1) -> Any:
    if depth > MAX_DEPTH:
        raise too_deep(origin)
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str):
        return str.encode(value).decode()  # which checks it, and drops a subclass
    if isinstance(value, Mapping):
        return {k if type(k) is int else str(k): _plain(own, origin, depth + 1) for k, own in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(own, origin, depth + 1) for own in value]
    if type(value) not in _PLAIN:
        raise UserError(f"{origin} holds a {type(value).__name__}. Give text, numbers, dates, lists and dicts.")
    return value
