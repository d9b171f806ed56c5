"""Pickling a user's functions and classes for another process, which may be unable to import them.

Pickle stores a function by reference: as its module and name. Here a user's code is stored by value instead: as
bytecode, together with the globals and closure variables that it uses. Libraries' code stays by reference.
"""

import functools
import inspect
import io
import linecache
import marshal
import pickle
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.errors import UserError, first_line
from nemo_rl.runtime.user_code.loading import UserSourceLoader, explaining_import_errors, is_library, is_user_module

_CachedFunction = type(functools.cache(len))
_IMPORT_ATTRIBUTES = ("__builtins__", "__loader__", "__spec__")
_registry_lock = threading.Lock()


def pickled(what: str, objects: Sequence[Callable[..., Any]], copy_imports: bool = True) -> bytes:
    """Pickle a user's callables, together with the current values of the variables that they use.

    If a module holds something that cannot be pickled, such as a lock, its code is stored by reference instead, and
    the other process must import the module.

    Args:
        what: Names the objects at the start of an error message, as in "The loss".
        objects: Functions, classes or other callables.
        copy_imports: Whether to copy the user's other modules that the objects use. If False, only the modules that
            define the objects are copied. That suits a child process, which can import the others.

    Raises:
        UserError: The objects cannot be pickled in any of these ways.
    """
    defining_modules = [inspect.getmodule(getattr(code, "func", code)) for code in objects]  # `func` is a partial's

    def defines_an_object(module: ModuleType) -> bool:
        return module in defining_modules and not is_library(getattr(module, "__file__", None) or "")

    def belongs_to_user(module: ModuleType) -> bool:
        return defines_an_object(module) or is_user_module(module) or _is_user_folder(module)

    for should_copy in (belongs_to_user, defines_an_object) if copy_imports else (defines_an_object,):
        with suppress(Exception):  # objects refuse to be pickled with exceptions of many types
            return _dumps(objects, should_copy)
    try:
        return _dumps(objects, should_copy=lambda module: False)
    except Exception as error:
        raise UserError(
            f"{what} runs in another process, but refers to something that cannot be copied there "
            f"({first_line(error)}). Create clients, locks and open files inside the function, or import it from a "
            "module."
        ) from error


def unpickled(key: str, payload: bytes) -> list[Any]:
    """Return the objects that `pickled` stored. Raises a UserError that names the config key `key` if that fails."""
    stream = io.BytesIO(payload)
    with explaining_import_errors(FROM_PYTHON, key):
        objects = pickle.load(stream)
    linecache.cache.update(pickle.load(stream))
    return list(objects)


def _dumps(objects: Sequence[Any], should_copy: Callable[[ModuleType], bool]) -> bytes:
    stream = io.BytesIO()
    pickler = _Pickler(stream, should_copy)
    pickler.dump(objects)
    # A notebook's cells are in no file, so tracebacks need their lines sent along. Their cache entries have no mtime.
    cached_lines = {filename: linecache.cache.get(filename, ()) for filename in sorted(pickler.filenames)}
    pickle.dump({filename: entry for filename, entry in cached_lines.items() if entry[1:2] == (None,)}, stream)
    return stream.getvalue()


def _is_user_folder(module: ModuleType) -> bool:
    """Whether `module` is a user's package without an __init__.py."""
    folders = list(vars(module).get("__path__", ())) if type(module) is ModuleType else []
    return bool(folders) and vars(module).get("__file__") is None and not any(map(is_library, folders))


class _Pickler(cloudpickle.Pickler):
    """Pickles by value the modules that `should_copy` chooses, and their functions and classes."""

    def __init__(self, stream: io.BytesIO, should_copy: Callable[[ModuleType], bool]) -> None:
        super().__init__(stream)
        self.filenames: set[str] = set()  # of all the code that was pickled by value
        self._should_copy = should_copy

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the code's filename, which a traceback needs
            self.filenames.add(value.co_filename)
            return marshal.loads, (marshal.dumps(value),)
        if type(value) is ModuleType and (self._is_copied(value) or value.__name__ not in sys.modules):
            # The attributes are set after the module exists, so that modules may import each other.
            attributes = {name: member for name, member in vars(value).items() if name not in _IMPORT_ATTRIBUTES}
            return ModuleType, (value.__name__,), attributes
        if isinstance(value, _CachedFunction):
            module = sys.modules.get(value.__module__)
            if module is None or self._is_copied(module):
                # `functools.cache` pickles only by reference. The copy starts with an empty cache.
                return _with_cache, (value.__wrapped__, value.cache_parameters())
        if isinstance(value, FunctionType | type):
            module = sys.modules.get(value.__module__)
            if module is not None and self._is_copied(module):
                return self._reduce_by_value(value, module)
        return super().reducer_override(value)

    def _is_copied(self, module: ModuleType) -> bool:
        """Whether to pickle a module by value. Always true if a `UserImporter` loaded it, as `import` may miss it."""
        return isinstance(getattr(module, "__loader__", None), UserSourceLoader) or self._should_copy(module)

    def _reduce_by_value(self, value: Any, module: ModuleType) -> Any:
        """Make cloudpickle store a function or class of `module` by value.

        cloudpickle's only switch for this is a global registry, so `module` is registered just for this call.
        """
        with _registry_lock:
            if module.__name__ in cloudpickle.list_registry_pickle_by_value():
                return super().reducer_override(value)
            cloudpickle.register_pickle_by_value(module)
            try:
                return super().reducer_override(value)
            finally:
                cloudpickle.unregister_pickle_by_value(module)


def _with_cache(function: Callable[..., Any], cache_parameters: dict[str, Any]) -> Callable[..., Any]:
    return functools.lru_cache(**cache_parameters)(function)
