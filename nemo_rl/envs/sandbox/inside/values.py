"""How values cross between the program's process and the tester's, as JSON.

Plain data is copied. Any other object stays where it is, and the other side gets a proxy (`proxies.py`). The tester
decodes what the model's code has sent, so decoding calls only the constructors that this file lists. pickle would call
anything.
"""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import chain, count
from operator import is_
from typing import Any

PROGRAM_MODULE = "solution"  # the `__name__` of the model's code
TESTS_MODULE = "__main__"
MAX_LINKED_ITEMS = 2000  # of the containers that stay linked after the call in which they crossed

_MUTABLE: dict[str, Any] = {
    kind.__name__: kind for kind in (list, set, dict, bytearray, deque, Counter, OrderedDict, defaultdict)
}
# Types that are rebuilt from their constructor's arguments, as (module, name).
_IMMUTABLE = {
    *(("builtins", name) for name in ("tuple", "frozenset", "complex", "range", "slice")),
    *(("datetime", name) for name in ("date", "time", "datetime", "timedelta", "timezone")),
    *(("pathlib", name) for name in ("PosixPath", "PurePosixPath")),
    ("decimal", "Decimal"),
    ("fractions", "Fraction"),
    ("uuid", "UUID"),
    ("zoneinfo", "ZoneInfo"),
}
_KNOWN_TYPES = {
    *_IMMUTABLE,
    *((kind.__module__, name) for name, kind in _MUTABLE.items()),
    *(("builtins", name) for name in ("bool", "int", "float", "str", "bytes", "object")),
}
_JSON_TYPES = (type(None), bool, float, str)
_CONSTANTS = {"NotImplemented": NotImplemented, "Ellipsis": Ellipsis}
_LARGEST_JSON_INTEGER = 1 << 64  # Python refuses to write a huge integer in decimal


class Codec:
    """One side's encoder and decoder. A value is a JSON scalar, or a list that starts with a tag.

    A copied list, dict, set or array stays *linked* to its original: each message carries the changes to such
    containers, so that a function can sort its argument in place.

    Args:
        is_tester: Which side this is.
        encode_other: Encodes what is not plain data.
        decode_other: Decodes that, given the tag and the other fields.
    """

    def __init__(self, is_tester: bool, encode_other: Callable[[Any], Any], decode_other: Callable[..., Any]) -> None:
        self._encode_other = encode_other
        self._decode_other = decode_other
        # The tester gives odd numbers to new containers and the program even ones, so that the two never clash.
        self._new_numbers = count(start=1 if is_tester else 0, step=2)
        self._linked: dict[int, Any] = {}  # by the number that both sides know it by
        self._numbers: dict[int, int] = {}  # by `id`
        self._last_synced: dict[int, list[Any] | bytes] = {}

    def encode(self, value: Any) -> Any:
        kind = type(value)
        if kind in _JSON_TYPES:
            return value
        if kind is int:
            return value if abs(value) < _LARGEST_JSON_INTEGER else ["int", hex(value)]
        if kind is bytes:
            return ["bytes", value.hex()]
        if id(value) in self._numbers:
            return ["linked", self._numbers[id(value)]]
        if _MUTABLE.get(kind.__name__) is kind or (_is_numpy(value, "ndarray") and kind.__name__ == "ndarray"):
            number = next(self._new_numbers)
            self._link(number, value)
            return ["mutable", kind.__name__, number, self.encode(_settings(value)), self._encode_contents(number)]
        if _name_of(kind) in _IMMUTABLE:
            return ["immutable", *_name_of(kind), list(map(self.encode, _constructor_arguments(value)))]
        if _is_numpy(value, "generic"):
            return ["numpy scalar", value.dtype.str, value.tobytes().hex()]
        if value is NotImplemented or value is Ellipsis:
            return ["constant", repr(value)]
        if issubclass(kind, type) and _name_of(value) in _KNOWN_TYPES:
            return ["type", *_name_of(value)]
        if issubclass(kind, type) and _is_library_error(value):
            return ["error type", [_name_of(base) for base in value.__mro__]]
        if _is_library_error(kind):
            return ["error", self.encode(kind), self.encode(value.args)]
        return self._encode_other(value)

    def decode(self, data: Any) -> Any:
        if not isinstance(data, list):
            if isinstance(data, dict):
                raise ValueError("a value is never a JSON object")
            return data
        match data:
            case ["int", digits]:
                return int(digits, 16)
            case ["bytes", digits]:
                return bytes.fromhex(digits)
            case ["linked", number]:
                return self._linked[number]
            case ["mutable", name, number, settings, contents] if number not in self._linked:
                container = _empty_container(name, self.decode(settings))
                self._link(number, container)
                self._refill(number, contents)
                return container
            case ["immutable", module, name, arguments] if (module, name) in _IMMUTABLE:
                return getattr(import_module(module), name)(*map(self.decode, arguments))
            case ["numpy scalar", dtype, digits]:
                return import_module("numpy").frombuffer(bytes.fromhex(digits), dtype)[0]
            case ["constant", name]:
                return _CONSTANTS[name]
            case ["type", module, name] if (module, name) in _KNOWN_TYPES:
                return getattr(import_module(module), name)
            case ["error type", names]:
                return _error_type(names)
            case ["error", ["error type", names], arguments]:
                return _error(_error_type(names), self.decode(arguments))
        return self._decode_other(*data)

    def changes(self) -> list[Any]:
        """Encode the contents of the linked containers that this side has changed since the last message."""
        changed = [number for number, old in self._last_synced.items() if _differ(old, _contents(self._linked[number]))]
        return [[number, self._encode_contents(number)] for number in changed]

    def apply_changes(self, changes: list[Any]) -> None:
        for number, contents in changes:
            self._refill(number, contents)

    def unlink_unneeded(self) -> list[int]:
        """Unlink the containers that this side no longer uses, or all if they are large. Return their numbers."""
        numbers = list(self._linked)
        for number in numbers:
            if sys.getrefcount(self._linked[number]) == 2:  # `_linked`, and the call's argument
                self.unlink(number)
        if sum(1 + len(contents) for contents in self._last_synced.values()) > MAX_LINKED_ITEMS:
            for number in list(self._linked):
                self.unlink(number)
        return [number for number in numbers if number not in self._linked]

    def unlink(self, number: int) -> None:
        del self._numbers[id(self._linked.pop(number))]
        del self._last_synced[number]

    def _link(self, number: int, container: Any) -> None:
        self._linked[number] = container
        self._numbers[id(container)] = number

    def _encode_contents(self, number: int) -> Any:
        contents = self._last_synced[number] = _contents(self._linked[number])
        return contents.hex() if isinstance(contents, bytes) else list(map(self.encode, contents))

    def _refill(self, number: int, encoded: Any) -> None:
        container = self._linked[number]
        if isinstance(container, bytearray):
            container[:] = bytes.fromhex(encoded)
        elif _is_numpy(container, "ndarray"):
            flat = import_module("numpy").frombuffer(bytes.fromhex(encoded), container.dtype)
            container[...] = flat.reshape(container.shape)
        else:
            items = list(map(self.decode, encoded))
            container.clear()
            if isinstance(container, dict):
                for key, value in zip(items[::2], items[1::2], strict=True):
                    container[key] = value
            elif isinstance(container, set):
                container.update(items)
            else:
                container.extend(items)
        self._last_synced[number] = _contents(container)


def _contents(container: Any) -> list[Any] | bytes:
    if isinstance(container, bytearray):
        return bytes(container)
    if _is_numpy(container, "ndarray"):
        return container.tobytes()
    items: Iterator[Any] = chain.from_iterable(container.items()) if isinstance(container, dict) else iter(container)
    return list(items)


def _differ(old: list[Any] | bytes, new: list[Any] | bytes) -> bool:
    return old != new if isinstance(old, bytes) else len(old) != len(new) or not all(map(is_, old, new))


def _settings(container: Any) -> Any:
    """Return what `_empty_container` needs to know."""
    if isinstance(container, deque):
        return container.maxlen
    if isinstance(container, defaultdict):
        return container.default_factory
    return (container.shape, container.dtype.str) if _is_numpy(container, "ndarray") else None


def _empty_container(name: str, settings: Any) -> Any:
    if name == "ndarray":
        return import_module("numpy").zeros(*settings)
    if name == "deque":
        return deque(maxlen=settings)
    return defaultdict(settings) if name == "defaultdict" else _MUTABLE[name]()


def _constructor_arguments(value: Any) -> tuple[Any, ...]:
    match type(value).__name__:
        case "tuple" | "frozenset":
            return (list(value),)
        case "complex":
            return value.real, value.imag
        case "UUID" | "ZoneInfo":
            return (str(value),)
    return value.__reduce__()[1]


def _is_numpy(value: Any, class_name: str) -> bool:
    """Whether this is a NumPy array or scalar of numbers, text or dates."""
    if type(value).__module__ != "numpy":
        return False
    return isinstance(value, getattr(sys.modules["numpy"], class_name)) and value.dtype.kind in "biufcSUmM"


def _name_of(kind: type) -> tuple[str, str]:
    return kind.__module__, kind.__name__


def _is_library_error(kind: type) -> bool:
    return issubclass(kind, Exception) and kind.__module__ not in (PROGRAM_MODULE, TESTS_MODULE)


def _error_type(names: list[list[str]]) -> type[Exception]:
    """Return the first of these classes that this side has imported. The signals of test frameworks do not count."""
    for module, name in names:
        if module in sys.modules and not module.startswith(("unittest", "pytest", "_pytest")):
            found = vars(sys.modules[module]).get(name)
            if isinstance(found, type) and _is_library_error(found) and "Skip" not in found.__name__:
                return found
    return Exception


def _error(kind: type[Exception], arguments: tuple[Any, ...]) -> Exception:
    """Rebuild an exception. A library's constructor may take other arguments than it stores, so it is not called."""
    if kind.__module__ == "builtins":
        return kind(*arguments)
    error = kind.__new__(kind)
    error.args = arguments
    return error
