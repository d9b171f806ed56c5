"""Digests of a user's functions, with which a resumed run can tell whether one has changed.

Checkpoints store these digests, so any change to what is hashed makes stored runs refuse to resume.
"""

import copyreg
import dis
import hashlib
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

from nemo_rl.runtime.user_code.loading import is_library

# A library's function is hashed by its module and name. These public functions are hashed under a fixed module name,
# so that the digests in existing checkpoints stay valid.
_HASHED_MODULE_NAMES = {("nemo_rl.envs.math.grader", "is_correct"): "nemo_rl.rewards.math"}


def object_digest(code: object) -> str:
    """Hash a function, class or other object, together with the values and the user's other code that it refers to.

    The digest is the same in every process. A hash of the pickle would not be: a pickle differs with the order of sets,
    the addresses of tensors, and a function's file and line.
    """
    return _Hasher().digest(code).hex()[:16]


class _Hasher:
    """Hashes an object graph depth first, visiting each object once."""

    def __init__(self) -> None:
        # Digests by id. Each entry also holds its object, so that no other object can reuse the id.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def digest(self, value: object) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return hashlib.sha256(value if isinstance(value, bytes) else ascii(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            parts = [type(value).__name__.encode()]
            # An object that cannot be taken apart, such as a lock or a client, is hashed by its type alone.
            with suppress(Exception):
                parts += [self.digest(part) for part in self._parts(value)]
            self._seen[id(value)] = value, hashlib.sha256(b"".join(parts)).digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        """Return the objects whose digests make up the digest of `value`."""
        if type(value) in (list, tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if type(value) is dict:
            return sorted(map(self.digest, value.items()))
        if _is_random_generator(value):  # its state differs in each process, and says nothing about the code
            return []
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, staticmethod | classmethod):
            return [value.__func__]
        if isinstance(value, ModuleType):
            return [value.__name__] if _is_installed(value) else [inspect.getsource(value)]
        torch = sys.modules.get("torch")
        if torch and isinstance(value, torch.Tensor):
            return list(value.shape), value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        return _reduced_parts(value)


def _is_random_generator(value: Any) -> bool:
    numpy_random = sys.modules.get("numpy.random")  # not imported here, so that a reward process starts quickly
    if numpy_random and isinstance(value, numpy_random.RandomState | numpy_random.Generator):
        return True
    return isinstance(value, random.Random)


def _reduced_parts(value: Any) -> list[Any]:
    """Return the objects that pickle would store for `value`."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):  # it is pickled by name, as a function under `functools.cache` is
        return [reduced, getattr(value, "__wrapped__", None)]
    return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_parts(function: FunctionType) -> list[Any]:
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            closure_values.append(cell.cell_contents)
    if is_library(function.__code__.co_filename):  # upgrading a library does not count as a change
        module = _HASHED_MODULE_NAMES.get((function.__module__, function.__qualname__), function.__module__)
        return [module, function.__qualname__, closure_values]
    used_globals = {
        name: function.__globals__[name]
        for name in sorted(_global_names(function.__code__))
        if name in function.__globals__
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, closure_values, used_globals]


def _global_names(code: CodeType) -> set[str]:
    """Return the global names that `code` reads, including in its nested functions."""
    names = set()
    for instruction in dis.get_instructions(code):
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            names.add(instruction.argval)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names |= _global_names(constant)
    return names


def _class_parts(cls: type) -> list[Any]:
    if _is_installed(sys.modules.get(cls.__module__)):
        return [cls.__module__, cls.__qualname__]
    # Members with special names are skipped, except for methods. Under such names, Python and libraries such as
    # pydantic keep bookkeeping that differs in each process.
    members = {
        name: member
        for name, member in vars(cls).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [cls.__bases__, members]


def _is_installed(module: ModuleType | None) -> bool:
    """Whether a module is built in or belongs to a library."""
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or is_library(file)
