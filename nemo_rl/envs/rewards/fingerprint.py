"""Digests of what decides a reward, so that a resumed run can tell whether it has changed."""

import copyreg
import dis
import hashlib
import inspect
import random
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from nemo_rl.base import checksums
from nemo_rl.envs.rewards.sources import is_library

# Their state differs in each process, and means nothing about the reward.
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)


def object_digest(code: object) -> str:
    """Of a function, class or other object, with the values and the user's other code that it refers to.

    A pickle would not do: it differs with the order of sets, the addresses of tensors, and a function's file and line.
    """
    return _Walk().digest(code).hex()[:16]


def model_digest(name: str) -> str:
    """Of a reward model that has been loaded: its folder's files, or its commit on the hub."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        from huggingface_hub import try_to_load_from_cache

        return Path(str(try_to_load_from_cache(name, "config.json"))).parent.name[:16]
    files = [path.name for path in folder.iterdir() if path.is_file() and path.suffix != ".md" and path.name[0] != "."]
    return checksums.of_bytes(repr(sorted(checksums.of_files(folder, files).items())).encode())[:16]


class _Walk:
    def __init__(self) -> None:
        # By id. Each entry holds its object, so that no other can take the id.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def digest(self, value: object) -> bytes:
        if value is None or type(value) in (bool, int, float, complex, str, bytes):
            return hashlib.sha256(value if isinstance(value, bytes) else ascii(value).encode()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"cycle"
            parts = [type(value).__name__.encode()]
            # An object that cannot be taken apart, such as a lock or a client, is known by its type.
            with suppress(Exception):
                parts += [self.digest(part) for part in self._parts(value)]
            self._seen[id(value)] = value, hashlib.sha256(b"".join(parts)).digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return value
        if isinstance(value, set | frozenset):
            return sorted(map(self.digest, value))
        if type(value) is dict:
            return sorted(map(self.digest, value.items()))
        if isinstance(value, _GENERATORS):
            return []
        if isinstance(value, CodeType):
            return value.co_code, value.co_consts, value.co_names
        if isinstance(value, FunctionType):
            return _function_parts(value)
        if isinstance(value, type):
            return _class_parts(value)
        if isinstance(value, staticmethod | classmethod | property):
            return [value.fget if isinstance(value, property) else value.__func__]
        if isinstance(value, ModuleType):
            return [value.__name__] if _is_installed(value) else [inspect.getsource(value)]
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return list(value.shape), value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        # Anything else consists of what pickle would store for it.
        reducer = copyreg.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
        if isinstance(reduced, str):  # it goes by its name, as a function under `functools.cache` does
            return [reduced, getattr(value, "__wrapped__", None)]
        return [list(part) if isinstance(part, Iterator) else part for part in reduced]


def _function_parts(function: FunctionType) -> list[Any]:
    captured = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # a variable that has no value yet
            captured.append(cell.cell_contents)
    if is_library(Path(function.__code__.co_filename)):  # upgrading a library is no change of the reward
        return [function.__module__, function.__qualname__, captured]
    used = {
        name: function.__globals__[name]
        for name in sorted(_global_names(function.__code__))
        if name in function.__globals__
    }
    return [function.__code__, function.__defaults__, function.__kwdefaults__, captured, used]


def _global_names(code: CodeType) -> set[str]:
    names = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return names.union(*(_global_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def _class_parts(kind: type) -> list[Any]:
    if _is_installed(sys.modules.get(kind.__module__)):
        return [kind.__module__, kind.__qualname__]
    # Under special names, Python and libraries such as pydantic keep notes that differ in each process.
    members = {
        name: member
        for name, member in vars(kind).items()
        if isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))
    }
    return [kind.__bases__, members]


def _is_installed(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    file = getattr(module, "__file__", None)
    return file is None or is_library(Path(file))
