"""JSON that also round-trips tuples, bytes, dates and the other Python values that data rows and optimizers hold.

The data cache and checkpoints use it in place of pickle, so that reading a file can never run code. A value that JSON
has no type for is stored as `{"\\u0000": [type name, arguments...]}`.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from nemo_rl.base.image import Image, ImageInput

_TAG = "\0"  # the key that marks a JSON object as an encoded Python value


def dumps(value: Any) -> bytes:
    """Serialise a value. Raises TypeError if it contains a type that this module does not know."""
    return json.dumps(_encode(value), separators=(",", ":")).encode()


def loads(content: bytes) -> Any:
    """The inverse of `dumps`."""
    return json.loads(content, object_hook=_decode_object)


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return list(map(_encode, value))
    if isinstance(value, dict) and _TAG not in value and all(isinstance(key, str) for key in value):
        return {key: _encode(child) for key, child in value.items()}
    return {_TAG: _type_and_arguments(value)}


def _type_and_arguments(value: Any) -> list[Any]:
    """A key of `_DECODERS`, followed by the arguments for that decoder."""
    match value:
        case dict():
            return ["dict", *(_encode([key, child]) for key, child in value.items())]
        case tuple():
            return ["tuple", *map(_encode, value)]
        case bytes():
            return ["bytes", b64encode(value).decode()]
        case Image():  # one that is in a file is stored as its path
            data = None if value.path else value.data
            return ["image", *map(_encode, (value.digest, value.size, value.path, data, value.checksum))]
        case ImageInput():
            return ["image input", *map(_encode, vars(value).values())]
        case Decimal() | UUID():
            return [type(value).__name__.lower(), str(value)]
        # Arrow returns pandas' subclasses for times with nanoseconds.
        case datetime() | timedelta() if type(value).__module__.startswith("pandas"):
            return ["pandas", type(value).__name__, value.isoformat(), _zone_name(value)]  # type: ignore[union-attr]
        case datetime():
            zone = _zone_name(value)
            return ["datetime", value.isoformat(), zone] if zone else ["fixed datetime", value.isoformat()]
        case date() | time():
            return [type(value).__name__, value.isoformat()]
        case timedelta():
            return ["timedelta", value.days, value.seconds, value.microseconds]
    raise TypeError(f"a {type(value).__name__} cannot be stored")


def _zone_name(value: Any) -> str | None:
    """The name of a value's time zone, such as Europe/Paris, whether it is from zoneinfo or from pytz."""
    time_zone = getattr(value, "tzinfo", None)
    return getattr(time_zone, "key", None) or getattr(time_zone, "zone", None)


def _decode_object(fields: dict[str, Any]) -> Any:
    if _TAG not in fields:
        return fields
    type_name, *arguments = fields[_TAG]
    return _DECODERS[type_name](*arguments)


def _decode_pandas(class_name: str, text: str, zone: str | None) -> Any:
    import pandas

    if class_name == "Timedelta":
        return pandas.Timedelta(text)
    return pandas.Timestamp(text).tz_convert(zone) if zone else pandas.Timestamp(text)


_DECODERS: dict[str, Callable[..., Any]] = {
    "dict": lambda *pairs: dict(pairs),
    "tuple": lambda *elements: elements,
    "bytes": b64decode,
    "image": Image,
    "image input": ImageInput,
    "decimal": Decimal,
    "uuid": UUID,
    "datetime": lambda text, zone: datetime.fromisoformat(text).astimezone(ZoneInfo(zone)),
    "fixed datetime": datetime.fromisoformat,  # with a fixed offset from UTC, or with none
    "date": date.fromisoformat,
    "time": time.fromisoformat,
    "timedelta": timedelta,
    "pandas": _decode_pandas,
}
