"""Getting a user's code into the process that runs it: by its name, or pickled by the driver."""

import importlib
import importlib.util
import inspect
import io
import linecache
import marshal
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.envs.rewards.sources import KeptSources, is_library
from nemo_rl.errors import UserError, first_line, nearest
from nemo_rl.rollouts.scores import Failure

_files: dict[Path, ModuleType] = {}  # those that this process has imported by their paths


def pickled(what: str, objects: Sequence[Callable[..., Any]]) -> bytes:
    """The objects with the values that they refer to, as they are now. Failing that, the names of their modules."""
    modules = filter(None, (inspect.getmodule(getattr(own, "func", own)) for own in objects))
    # A notebook's cells are in no file, so a traceback needs their lines sent along.
    cells = {file: entry for file, entry in linecache.cache.items() if entry[1:2] == (None,)}
    with ExitStack() as stack, suppress(Exception):  # objects refuse in their own ways
        for module in {own for own in modules if not is_library(Path(getattr(own, "__file__", None) or ""))}:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return _dumps((objects, cells))
    try:
        return _dumps((objects, cells))
    except Exception as error:
        raise UserError(
            f"{what} runs in another process, but refers to something that cannot be copied there "
            f"({first_line(error)}). Create clients, locks and open files inside the function, or import it from a "
            "module."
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


def load_reward(name: str, payload: bytes | None, sources: KeptSources) -> tuple[Callable[..., Any], str]:
    """The function, and text that has all the names that its code uses."""
    if payload is not None:
        (function,) = unpickled("reward", payload)
        return function, payload.decode("latin-1") + _source(inspect.getmodule(function))
    function, module = load("reward", name, sources)
    return function, _source(module) + _source(inspect.getmodule(function))


def unpickled(key: str, payload: bytes) -> list[Any]:
    """Here and below, `key` is the one in the `env` section that names the code."""
    with _importing(FROM_PYTHON, key):
        objects, cells = pickle.loads(payload)
    linecache.cache.update(cells)
    return list(objects)


def load(key: str, name: str, sources: KeptSources) -> tuple[Any, ModuleType]:
    """What `file.py:name` or `my.module:name` stands for, and its module. Only `tools` may name a list."""
    where, _, attribute = name.rpartition(":")
    if where == FROM_PYTHON:
        raise UserError(f"env.{key}={name} stands for a function. Pass it to nemo_rl.train as {key}=.")
    with _importing(where, key):
        module = _import(where, sources)
    found = getattr(module, attribute, None)
    if not (callable(found) or (key == "tools" and isinstance(found, list | tuple))):
        functions = [other for other, value in vars(module).items() if callable(value)]
        hint = f" Did you mean {nearest(attribute, functions)}?" if functions else ""
        kind = "class" if key == "environment" else "function"
        if found is not None:
            raise UserError(f"env.{key}={name} is of type {type(found).__name__}, and must be a {kind}.")
        raise UserError(f"{where} has no {kind} {attribute}, which env.{key} names.{hint}")
    return found, module


@contextmanager
def _importing(where: str, key: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        trace = Failure.of(error).traceback.rstrip()
        shown = f"\n{trace}" if "\n" in trace and not isinstance(error, ImportError) else ""
        raise UserError(f"Cannot import {where} for env.{key} ({first_line(error)}).{shown}") from error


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
    if (path := Path(where).expanduser().resolve()) in _files:  # so that the functions of one file share its state
        return _files[path]
    sys.path.append(str(path.parent))
    spec = sources.spec(where, f"nemo_rl_reward_{path.stem}", str(path))
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    _files[path] = module
    return module


def seed_libraries(seed: int) -> None:
    """So that what a function draws depends neither on the process that it runs in, nor on a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
