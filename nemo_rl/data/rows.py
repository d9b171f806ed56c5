"""A row of data as it was read, and the limits on one."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any

from nemo_rl.errors import UserError, nearest

MAX_ROW_CHARACTERS = 2**25
MAX_DEPTH = 64
MAX_MESSAGES = 10_000

_FLAG = re.compile(r"true|false|on|off|yes|no|none|null|n/a|enabled|disabled|auto|low|medium|high", re.IGNORECASE)
# One word with a digit or an inner separator, as in 17, doc_a and docs/x.md; or an address.
_ID = re.compile(r"(?=.*(\d|\w[_./]\w))[\w./:#-]{1,200}|https?://\S+", re.ASCII)


@dataclass(frozen=True)
class Row:
    columns: dict[str, Any]
    origin: str  # such as "file, line 3", for error messages
    size: int = 0  # roughly, in characters
    null_filled: bool = False  # Arrow gives each object the keys of all the others, with null values
    delimiter: str = ""  # of the CSV or TSV file that it comes from
    may_be_suspect: bool = False  # `data.allow_suspect_rows`: it is taken as written, even if it looks like a mistake

    @cached_property
    def _names(self) -> dict[str, str]:
        return {name.strip().lower(): name for name in self.columns}

    def find(self, *names: str) -> str | None:
        """Name the first of these columns that has a value, or else the first that exists. Case is ignored."""
        present = [self._names[name] for name in names if name in self._names]
        return next((name for name in present if not is_blank(self.columns[name])), present[0] if present else None)

    def get(self, *names: str) -> Any:
        """The value of the first of these columns that has one."""
        name = self.find(*names)
        return None if name is None or is_blank(self.columns[name]) else self.columns[name]

    def choose(self, chosen: str | None, usual: Sequence[str], key: str) -> str | None:
        """Name the column `chosen`, which the config's `key` gave; if that is None, the first of the `usual` ones."""
        if chosen is None:
            return self.find(*usual)
        if name := chosen if chosen in self.columns else self.find(chosen.strip().lower()):
            return name
        hint = f" Did you mean {nearest(chosen, self.columns)}?" if self.columns else ""
        raise UserError(f"{self.origin} has no column {chosen!r}, which {key} names.{hint}")

    def canonical_bytes(self) -> bytes:
        """Serialise all columns, so that rows with equal columns, in any order, give equal bytes."""
        return json.dumps(sorted(self.columns.items()), default=str).encode()

    @property
    def listing(self) -> str:
        return f"its columns are {', '.join(map(repr, self.columns)) or 'none':.300}"


def is_blank(value: Any) -> bool:
    """Whether a value is null, NaN or empty, which is how a table leaves a column out."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or value == [] or value != value


def is_flag_or_id(value: Any) -> bool:
    """Whether a value says something about a row, such as `off`, 17 or a file's name, and is no text for a model."""
    text = (as_text(value) or "").strip()
    return " " not in text and bool(_FLAG.fullmatch(text) or _ID.fullmatch(text))


def as_text(value: Any) -> str | None:
    """Convert a string or a number to text, and anything else to None."""
    if isinstance(value, float):
        value = Decimal(repr(value))
    if isinstance(value, Decimal):
        return f"{value:f}"
    return str(value) if isinstance(value, str | int) else None


def unwrapped(value: Any, origin: str) -> Any:
    """Decode a string that holds a JSON list or object, as a table's cell may. Return any other value as it is."""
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
    """Refuse what JSON can express and later stages cannot take. `source` is the text that `value` came from."""
    if source.count("[") + source.count("{") > MAX_DEPTH:
        check_depth(value, origin)
    if "\\ud" in source or "\\uD" in source:
        try:
            json.dumps(value, ensure_ascii=False).encode()
        except UnicodeError:
            raise UserError(f"{origin} is not valid Unicode: it has half of a surrogate pair.") from None


def check_depth(value: Any, origin: str) -> None:
    level = [value]
    for _ in range(MAX_DEPTH):
        members = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [member for items in members for member in items if isinstance(member, dict | list)]):
            return
    raise too_deep(origin)


def too_deep(origin: str) -> UserError:
    return UserError(f"{origin} is nested more than {MAX_DEPTH} levels deep. Flatten or remove the row.")


def too_large(origin: str) -> UserError:
    return UserError(f"{origin} has more than {MAX_ROW_CHARACTERS:,} characters. Split or remove the row.")
