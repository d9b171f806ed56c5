"""Proxies: what stands for an object or a class of the other process, and forwards each use of it.

The tester does not let the program decide a comparison with a value of the tests. That is what defeats an `__eq__`
that is always true.
"""

import operator
import os
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ClassVar, Protocol

_COMPARISONS = ("eq", "lt", "le", "gt", "ge")
_ARITHMETIC = (
    "add",
    "sub",
    "mul",
    "matmul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
)
# The special methods that a proxy has if its object has them.
SPECIAL_METHODS = tuple(
    f"__{name}__"
    for name in (
        *("call", "repr", "str", "format", "bool", "int", "float", "complex", "index", "bytes", "fspath"),
        *("len", "iter", "next", "reversed", "contains", "getitem", "setitem", "delitem", "enter", "exit"),
        *("aiter", "anext", "aenter", "aexit", "neg", "pos", "abs", "invert", "round", "divmod"),
        *_COMPARISONS,
        *(prefix + name for name in _ARITHMETIC for prefix in ("", "r", "i")),
    )
)
# An object of a subclass of these, such as a namedtuple, is compared by its value as that type.
PLAIN_BASES: dict[str, type] = {
    kind.__name__: kind for kind in (int, float, complex, str, bytes, tuple, list, dict, set, frozenset)
}
# Attributes with other double-underscore names are not forwarded. NumPy, for one, would take an address from them.
_FORWARDED_DUNDERS = ("__name__", "__qualname__", "__doc__", "__dict__", "__wrapped__", "__annotations__")
# A test compares by these too, as in `abs(result - 0.5) < 1e-6`.
_SUBTRACTIONS = ("__sub__", "__rsub__", "__isub__")


class Link(Protocol):
    """What a proxy needs of `peer.Peer`."""

    is_tester: bool

    def request(self, operation: str, proxy: Any, /, *args: Any, **kwargs: Any) -> Any: ...

    def hash_of(self, proxy: Any) -> int: ...


class ProxyClass(type):
    """The type of a class that stands for a class of the other process."""

    _link_: Link

    def __new__(cls, name: str, bases: tuple[type, ...], namespace: dict[str, Any]) -> "ProxyClass":
        if "_link_" not in namespace:
            raise TypeError(f"{name} cannot inherit from a class that is defined in another process")
        return super().__new__(cls, name, bases, namespace)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._link_.request("__call__", cls, *args, **kwargs)

    def __getattr__(cls, name: str) -> Any:
        return _get_attribute(cls, name)

    def __setattr__(cls, name: str, value: Any) -> None:
        if cls._link_.is_tester:
            cls._link_.request("setattr", cls, name, value)
        else:  # a program may give `ListNode` a `__lt__` for its own use, but cannot change the tests' class
            super().__setattr__(name, value)

    # For enums:
    def __iter__(cls) -> Any:
        return cls._link_.request("__iter__", cls)

    def __getitem__(cls, key: Any) -> Any:
        return cls._link_.request("__getitem__", cls, key)


class Proxy:
    """The base of every `ProxyClass`."""

    _link_: ClassVar[Link]
    _plain_base_: ClassVar[type | None]

    def __getattr__(self, name: str) -> Any:
        return _get_attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__"):  # such as an exception's traceback
            super().__setattr__(name, value)
        else:
            self._link_.request("setattr", self, name, value)

    def __delattr__(self, name: str) -> None:
        self._link_.request("delattr", self, name)

    def __copy__(self) -> Any:
        return self._link_.request("copy", self)

    def __deepcopy__(self, memo: object) -> Any:
        return self._link_.request("deepcopy", self)


def describe_class(kind: type) -> tuple[list[str], str | None]:
    """Return a class's special methods, and the name of the built-in type that its objects pass for."""
    methods = [name for name in SPECIAL_METHODS if any(vars(base).get(name) for base in kind.__mro__)]
    if kind is types.GeneratorType:
        return methods, "generator"
    if kind in (type({}.keys()), type({}.items())):
        return methods, "set"
    return methods, next((name for name, base in PLAIN_BASES.items() if issubclass(kind, base)), None)


def make_class(link: Link, name: str, bases: list[Any], methods: list[str], passes_for: str | None) -> ProxyClass:
    """Make the class that stands for one that `describe_class` has described."""
    namespace: dict[str, Any] = {method: _forwarder(method) for method in methods if method in SPECIAL_METHODS}
    namespace |= {"_link_": link, "_plain_base_": PLAIN_BASES.get(passes_for or "")}
    namespace["__hash__"] = lambda proxy: link.hash_of(proxy)
    namespace |= {attribute: _forwarded_property(attribute) for attribute in ("__doc__", "__dict__")}
    if passes_for:  # `isinstance` believes this attribute
        apparent = types.GeneratorType if passes_for == "generator" else PLAIN_BASES[passes_for]
        namespace["__class__"] = property(lambda _: apparent)

    # Real exception classes among the bases let `except` work.
    bases = [base for base in bases if isinstance(base, ProxyClass) or issubclass(base, Exception)]
    if any(issubclass(base, Exception) for base in bases):
        namespace["args"] = _forwarded_property("args")
    if not any(isinstance(base, ProxyClass) for base in bases):
        bases.insert(0, Proxy)
    return ProxyClass(name, tuple(bases), namespace)


def make_proxy(kind: ProxyClass) -> Any:
    real_base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    return real_base.__new__(kind)


def _get_attribute(proxy: Any, name: str) -> Any:
    if name.startswith("__") and name not in _FORWARDED_DUNDERS:
        raise AttributeError(name)
    return proxy._link_.request("getattr", proxy, name)


def _forwarded_property(name: str) -> property:
    return property(lambda proxy: _get_attribute(proxy, name))


def _forwarder(method: str) -> Callable[..., Any]:
    is_comparison = method.strip("_") in _COMPARISONS
    may_decide_a_test = is_comparison or method in _SUBTRACTIONS or method == "__contains__"

    def forward(proxy: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        if proxy._link_.is_tester and may_decide_a_test:
            return _decide(proxy, method, *args)
        return proxy._link_.request(method, proxy, *args, **kwargs)

    return forward


def _operate(method: str, value: Any, other: Any) -> Any:
    return other - value if method == "__rsub__" else getattr(operator, method)(value, other)


def _decide(proxy: Any, method: str, other: Any) -> Any:
    """Carry out, in the tester, an operation that may decide a test."""
    link = proxy._link_
    is_between_proxies = isinstance(other, Proxy)
    if proxy._plain_base_ and (not is_between_proxies or other._plain_base_):
        value = link.request("plain value", proxy, proxy._plain_base_.__name__)
        return _operate(method, value, other)
    if not is_between_proxies and method != "__contains__":
        if isinstance(other, int | float) and "__float__" in vars(type(proxy)):  # such as a number of SymPy
            is_integer = "__index__" in vars(type(proxy))
            return _operate(method, operator.index(proxy) if is_integer else float(proxy), other)
        return NotImplemented
    # Only the program knows when two of its objects are equal, or what one contains. It must not agree to everything.
    result = link.request(method, proxy, other)
    if method in ("__eq__", "__contains__"):
        with suppress(Exception):
            agrees_to_nonsense = result is not False and link.request(method, proxy, os.urandom(8).hex())
            if agrees_to_nonsense is not NotImplemented and agrees_to_nonsense:
                return False
    return result
