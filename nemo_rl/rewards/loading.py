"""Getting a user's function into a reward process: by its name, or pickled by the driver."""

import hashlib
import importlib
import importlib.util
import inspect
import io
import linecache
import marshal
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.errors import UserError, first_line, nearest
from nemo_rl.rewards.outcomes import Failure
from nemo_rl.rewards.sources import KeptSources, is_library


def pickled(name: str, function: Callable[..., Any]) -> bytes:
    """The function with the values that it refers to, as they are now. Failing that, the name of its module."""
    module = inspect.getmodule(getattr(function, "func", function))
    # A notebook's cells are in no file, so a traceback needs their lines sent along.
    cells = {file: entry for file, entry in linecache.cache.items() if entry[1:2] == (None,)}
    if module and not is_library(Path(getattr(module, "__file__", None) or "")):
        cloudpickle.register_pickle_by_value(module)
        try:
            with suppress(Exception):  # objects refuse in their own ways
                return _dumps((function, cells))
        finally:
            cloudpickle.unregister_pickle_by_value(module)
    try:
        return _dumps((function, cells))
    except Exception as error:
        raise UserError(
            f"The reward {name.rpartition(':')[2]} runs in another process, but refers to something that cannot be "
            f"copied there ({first_line(error)}). Create clients, locks and open files inside the function, or "
            "import it from a module."
        ) from error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """cloudpickle drops the name of a function's file, which a traceback needs."""
        if isinstance(value, CodeType):
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _dumps(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def digest(function: Callable[..., Any]) -> str:
    """Of its source, where that can be found."""
    own = getattr(function, "func", function)
    return hashlib.sha256(_source(own if inspect.isroutine(own) else type(own)).encode()).hexdigest()[:16]


def load(name: str, payload: bytes | None, sources: KeptSources) -> tuple[Callable[..., Any], str]:
    """The function, and text that has all the names that its code uses."""
    where, _, attribute = name.rpartition(":")
    if where == FROM_PYTHON and payload is None:
        raise UserError(f"env.reward={name} stands for a function. Pass it to nemo_rl.train as reward=.")
    try:
        if payload is not None:
            function, cells = pickle.loads(payload)
            linecache.cache.update(cells)
            return function, payload.decode("latin-1") + _source(inspect.getmodule(function))
        module = _import(where, sources)
    except Exception as error:
        trace = Failure.of(error).traceback.rstrip()
        shown = f"\n{trace}" if "\n" in trace and not isinstance(error, ImportError) else ""
        raise UserError(f"Cannot import {where} for env.reward ({first_line(error)}).{shown}") from error
    if not callable(function := getattr(module, attribute, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        hint = f" Did you mean {nearest(attribute, functions)}?" if functions else ""
        raise UserError(f"{where} has no function {attribute}, which env.reward names.{hint}")
    return function, _source(module) + _source(inspect.getmodule(function))


def _source(code: Any) -> str:
    try:
        return inspect.getsource(code)
    except (OSError, TypeError):
        return ""


def _import(where: str, sources: KeptSources) -> ModuleType:
    """A module from the working folder or the environment, or a file that may import its neighbours."""
    if not where.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(where)
    path = Path(where).expanduser().resolve()
    sys.path.append(str(path.parent))
    spec = sources.spec(where, f"nemo_rl_reward_{path.stem}", str(path))
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
