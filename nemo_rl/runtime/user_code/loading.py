"""Importing the code that a config names as `file.py:name` or `my.module:name`.

`load_object` imports one function into the calling process. Rewards and episodes use a `UserImporter` with a
`SourceSnapshot`, so that every process of a run gets the same code even if the user edits a file meanwhile.
"""

import hashlib
import importlib
import importlib.util
import os
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from functools import lru_cache
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any, Self

from nemo_rl.base import plain_json
from nemo_rl.base.failure import Failure
from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.errors import UserError, first_line, nearest

IMPORT_SECONDS = 600  # how long a child process may take to import a user's code, which may load a model

_LIBRARY_FOLDERS = (Path(os.__file__).parent, Path(__file__).parents[2])  # the standard library, and this package
# The arguments of `nemo_rl.train` that are not named after the last part of their config key.
_TRAIN_ARGUMENTS = {"loss_fn.function": "loss", "grpo.advantage_function": "advantage"}


def load_object(key: str, name: str) -> Any:
    """Import a user's function or class into this process.

    Each call reads the file anew, together with the neighbouring modules that the file imports at its top. Afterwards
    `sys.path` is as before, and the neighbours are no longer in `sys.modules`. A module that the caller has already
    imported is used as it is.

    Args:
        key: The config key that names the code, such as "loss_fn.function". It is used in messages.
        name: `file.py:name` or `my.module:name`.

    Raises:
        UserError: The import failed, or the module has no such callable.
    """
    with closing(UserImporter()) as importer, importer.active():
        found = importer.load(key, name)
    # pydantic, `typing` and torch.compile look a module up by name later, so the file's module stays registered.
    # Its name begins with `nemo_rl_user_`, and so hides no other module.
    sys.modules.update({module.__name__: module for module in importer.file_modules.values()})
    return found


class SourceSnapshot:
    """The source of a user's modules as a run first read it, in a folder that the run's processes share.

    A module's key is its dotted name, or the path that the config gives for a file.
    """

    _SUFFIX = ".source"

    def __init__(self, folder: str) -> None:
        self.folder = folder

    @classmethod
    def from_files(cls, folder: str, files: Mapping[str, bytes]) -> Self:
        """Rebuild another node's snapshot in `folder`, from its `files`."""
        for name, content in files.items():
            Path(folder, name).write_bytes(content)
        return cls(folder)

    def __contains__(self, key: str) -> bool:
        return self._file(key).exists()

    def read(self, key: str, path: str = "") -> tuple[str, bytes]:
        """Return a module's path and source. The first process to ask for `key` copies the source from `path`."""
        file = self._file(key)
        if not file.exists():
            with tempfile.NamedTemporaryFile(dir=self.folder) as draft, suppress(FileExistsError):
                draft.write(plain_json.dumps([key, path, Path(path).read_bytes()]))
                draft.flush()
                os.link(draft.name, file)  # the file appears whole, and the first of two processes wins
        _, stored_path, source = plain_json.loads(file.read_bytes())
        return stored_path, source

    def digests(self) -> dict[str, str]:
        """Return a digest of each module's source, by key."""
        digests = {}
        for content in self.files().values():
            key, _, source = plain_json.loads(content)
            digests[key] = hashlib.sha256(source).hexdigest()[:16]
        return dict(sorted(digests.items()))

    def files(self) -> dict[str, bytes]:
        """Return the folder's files by name, from which another node can rebuild the snapshot."""
        return {file.name: file.read_bytes() for file in Path(self.folder).glob(f"*{self._SUFFIX}")}

    def _file(self, key: str) -> Path:
        return Path(self.folder, hashlib.sha256(os.fsencode(key)).hexdigest() + self._SUFFIX)


class UserSourceLoader(SourceFileLoader):
    """Runs the given source, whatever the file at `path` or its cached bytecode now hold."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


class UserImporter(MetaPathFinder):
    """Loads users' code by name. As an import hook, it also serves the user's modules that this code imports.

    A child process calls `install` once. In the caller's process, user code runs inside `active()`, and `close`
    undoes the imports. Without a `snapshot`, sources are read straight from their files.
    """

    def __init__(self, snapshot: SourceSnapshot | None = None) -> None:
        self.file_modules: dict[Path, ModuleType] = {}  # imported by path
        self._snapshot = snapshot
        self._only_thread: int | None = None  # the thread whose imports the hook handles; None for all threads
        self._specs: dict[str, ModuleSpec] = {}  # of the user's modules that were imported through this object
        self._added_paths: list[str] = []

    def install(self) -> None:
        """Handle the imports of all threads from now on."""
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    @contextmanager
    def active(self) -> Iterator[None]:
        """Handle the imports of the current thread within the block."""
        self._only_thread = threading.get_ident()
        self.install()
        try:
            yield
        finally:
            self._uninstall()

    def close(self) -> None:
        """Remove the import hook, and whatever the user's imports have added to `sys.path` and `sys.modules`."""
        self._uninstall()
        while self._added_paths:
            with suppress(ValueError):
                sys.path.remove(self._added_paths.pop())
        while self._specs:
            name, spec = self._specs.popitem()
            module = sys.modules.get(name)
            if getattr(module, "__spec__", None) is not spec:
                continue
            del sys.modules[name]
            # A package that stays imported would go on serving the old module to `from package import module`.
            package, _, attribute = name.rpartition(".")
            if package not in self._specs and getattr(sys.modules.get(package), attribute, None) is module:
                delattr(sys.modules[package], attribute)

    def load(self, key: str, name: str) -> Any:
        """Return the callable that `name` stands for, as `load_object` does. Only `env.tools` may name a list."""
        location, _, attribute = name.rpartition(":")
        if location == FROM_PYTHON:
            argument = _TRAIN_ARGUMENTS.get(key, key.rpartition(".")[2])
            raise UserError(f"{key}={name} stands for a function. Pass it to nemo_rl.train as {argument}=.")
        if not location:
            raise UserError(f"{key}={name} names no function. Give my_file.py:name or my.module:name.")
        with explaining_import_errors(location, key):
            module = self._import(location)

        found = getattr(module, attribute, None)
        if callable(found) or (key == "env.tools" and isinstance(found, list | tuple)):
            return found
        kind = "class" if key == "env.environment" else "function"
        if found is not None:
            raise UserError(f"{key}={name} is of type {type(found).__name__}, and must be a {kind}.")
        callables = [member for member, value in vars(module).items() if callable(value)]
        hint = f" Did you mean {nearest(attribute, callables)}?" if callables else ""
        raise UserError(f"{location} has no {kind} {attribute}, which {key} names.{hint}")

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """The import hook. It serves the user's modules, and leaves libraries as Python finds them."""
        if self._only_thread not in (None, threading.get_ident()):
            return None
        if self._snapshot and name in self._snapshot:  # the file may have been deleted since
            return self._spec(name, key=name)
        spec = PathFinder.find_spec(name, path, target)
        if spec is None:
            return None
        if isinstance(spec.loader, SourceFileLoader) and not is_library(spec.loader.path):
            return self._spec(name, key=name, path=spec.loader.path)
        if spec.loader is None and not any(map(is_library, spec.submodule_search_locations or ())):
            self._specs[name] = spec  # a user's folder that has no __init__.py
        return spec

    def _uninstall(self) -> None:
        with suppress(ValueError):
            sys.meta_path.remove(self)

    def _import(self, location: str) -> ModuleType:
        importlib.invalidate_caches()  # the user may have written the file a moment ago
        paths_before = list(sys.path)
        try:
            module = self._import_file(location) if location.endswith(".py") else self._import_module(location)
        finally:
            self._added_paths += [path for path in sys.path if path not in paths_before]
        if self._only_thread is not None:
            self._record_earlier_imports(module, seen=set())
        return module

    def _import_module(self, name: str) -> ModuleType:
        """Import a module from the environment or the working folder."""
        _append_to_sys_path(Path.cwd())
        return importlib.import_module(name)

    def _import_file(self, location: str) -> ModuleType:
        """Import a file, which may import its neighbours. The functions of one file share one module."""
        path = Path(location).expanduser().resolve()
        if path not in self.file_modules:
            _append_to_sys_path(path.parent)
            spec = self._spec(f"nemo_rl_user_{path.stem}", key=location, path=str(path))
            module = importlib.util.module_from_spec(spec)
            sys.modules[spec.name] = module  # where dataclasses and pydantic look for a class's globals
            assert spec.loader is not None
            spec.loader.exec_module(module)
            self.file_modules[path] = module
        return self.file_modules[path]

    def _spec(self, module_name: str, key: str, path: str = "") -> ModuleSpec:
        if self._snapshot:
            path, source = self._snapshot.read(key, path)
        else:
            source = Path(path).read_bytes()
        loader = UserSourceLoader(module_name, path, source)
        spec = importlib.util.spec_from_file_location(module_name, path, loader=loader)
        assert spec is not None
        self._specs[module_name] = spec
        return spec

    def _record_earlier_imports(self, module: ModuleType | None, seen: set[ModuleType]) -> None:
        """Add `module` and the user's modules that it uses to the snapshot, if the caller had already imported them.

        Such modules never reach the import hook, but a resume must notice when they change.
        """
        if self._snapshot is None or module is None or module in seen or not is_user_module(module):
            return
        seen.add(module)
        if module.__name__ not in self._specs and module.__name__ != "__main__":
            with suppress(OSError):
                self._snapshot.read(module.__name__, str(module.__file__))
        for value in list(vars(module).values()):
            if isinstance(value, ModuleType):
                self._record_earlier_imports(value, seen)
            elif isinstance(value, FunctionType | type):
                self._record_earlier_imports(sys.modules.get(value.__module__), seen)


def _append_to_sys_path(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))


@contextmanager
def explaining_import_errors(location: str, key: str) -> Iterator[None]:
    """Turn an exception in the block into a UserError. It shows the user's frames, unless a module is just missing."""
    try:
        yield
    except Exception as error:
        message = f"Cannot import {location} for {key} ({first_line(error)})."
        trace = Failure.of(error).traceback.rstrip()
        if "\n" in trace and not isinstance(error, ImportError):
            message += f"\n{trace}"
        raise UserError(message) from error


@lru_cache(maxsize=4096)
def is_library(path: str) -> bool:
    """Whether a file belongs to an installed package, to the standard library or to nemo_rl, and not to the user."""
    file = Path(path)
    is_installed = "site-packages" in file.parts or "dist-packages" in file.parts
    return is_installed or any(file.is_relative_to(folder) for folder in _LIBRARY_FOLDERS)


def is_user_module(module: object) -> bool:
    """Whether `module` was imported from a Python file that does not belong to a library."""
    if type(module) is not ModuleType:  # libraries' lazy and fake modules are subclasses
        return False
    file = vars(module).get("__file__")
    return isinstance(file, str) and file.endswith(".py") and not is_library(file)
