"""JSON that gives back the Python values that rows and optimizers hold, for files that must not be pickles."""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

_TAG = "\0"  # the only key of an object that stands for another type
_DECODERS: dict[str, Callable[..., Any]] = {
    "dict": lambda *items: dict(items),
    "tuple": lambda *items: items,
    "bytes": b64decode,
    "decimal": Decimal,
    "uuid": UUID,
    "datetime": lambda text, zone: datetime.fromisoformat(text).astimezone(ZoneInfo(zone)),
    "fixed datetime": datetime.fromisoformat,
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": timedelta,
    "pandas": lambda kind, *arguments: _from_pandas(kind, *arguments),
}


def dumps(value: Any) -> bytes:
    """Raises TypeError for a type that it does not know."""
    return json.dumps(_encoded(value), separators=(",", ":")).encode()


def loads(content: bytes) -> Any:
    return json.loads(content, object_hook=lambda own: _DECODERS[own[_TAG][0]](*own[_TAG][1:]) if _TAG in own else own)


def _encoded(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_encoded, value))
    if isinstance(value, dict) and _TAG not in value and all(isinstance(key, str) for key in value):
        return {key: _encoded(own) for key, own in value.items()}
    return {_TAG: _tagged(value)}


def _tagged(value: Any) -> list[Any]:
    zone = getattr(known := getattr(value, "tzinfo", None), "key", None) or getattr(known, "zone", None)
    match value:
        case dict():
            return ["dict", *(_encoded(list(item)) for item in value.items())]
        case tuple():
            return ["tuple", *map(_encoded, value)]
        case bytes():
            return ["bytes", b64encode(value).decode()]
        case Decimal() | UUID():
            return [type(value).__name__.lower(), str(value)]
        case datetime() | timedelta() if type(value).__module__.startswith("pandas"):  # Arrow's, for nanoseconds
            return ["pandas", type(value).__name__, value.isoformat(), zone]  # type: ignore[union-attr]
        case datetime():
            return ["datetime", value.isoformat(), zone] if zone else ["fixed datetime", value.isoformat()]
        case date() | time():
            return [type(value).__name__, value.isoformat()]
        case timedelta():
            return ["timedelta", value.days, value.seconds, value.microseconds]
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _from_pandas(kind: str, text: str, zone: str | None) -> Any:
    import pandas

    if kind == "Timedelta":
        return pandas.Timedelta(text)
    return pandas.Timestamp(text).tz_convert(zone) if zone else pandas.Timestamp(text)
