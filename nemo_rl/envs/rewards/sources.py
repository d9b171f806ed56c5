"""The code of the user's rewards as a run first read it, so that editing a file does not change the run.

Reward processes come and go. They share a folder, in which the first to import one of the user's modules leaves
its source for the others.
"""

import hashlib
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

from nemo_rl.base import plain_json

_SUFFIX = ".source"
_LIBRARIES = (Path(os.__file__).parent, Path(__file__).parents[2])  # Python's own, and this one


class KeptSources(MetaPathFinder):
    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def digests(self) -> dict[str, str]:
        """By module name, or by the path in env.reward."""
        kept = (plain_json.loads(file.read_bytes()) for file in self._folder.glob(f"*{_SUFFIX}"))
        return dict(sorted((key, hashlib.sha256(source).hexdigest()[:16]) for key, _, source in kept))

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self._file(name).exists():
            return self.spec(name, name, "")
        found = PathFinder.find_spec(name, path, target)
        if found and isinstance(found.loader, SourceFileLoader) and not is_library(Path(found.loader.path)):
            return self.spec(name, name, found.loader.path)
        return found

    def spec(self, key: str, module: str, path: str) -> ModuleSpec | None:
        """For the source that is kept under `key`, which is read from `path` if there is none yet."""
        if not (file := self._file(key)).exists():
            with tempfile.NamedTemporaryFile(dir=self._folder) as new, suppress(FileExistsError):
                new.write(plain_json.dumps([key, path, Path(path).read_bytes()]))
                new.flush()
                os.link(new.name, file)  # it appears whole, and of two processes the first wins
        _, path, source = plain_json.loads(file.read_bytes())
        return spec_from_file_location(module, path, loader=_Loader(module, path, source))

    def _file(self, key: str) -> Path:
        return self._folder / (hashlib.sha256(os.fsencode(key)).hexdigest() + _SUFFIX)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        return compile(self._source, self.path, "exec", dont_inherit=True)


def is_library(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts) or any(map(path.is_relative_to, _LIBRARIES))
