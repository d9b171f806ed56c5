"""Where the Hugging Face copies of checkpoints are stored, and for how long. model_finder.py makes and uses them.

A copy is a float32 export in a folder named `step_N-ID`, where ID is a hash of the checkpoint's record. It can be in
two kinds of folder, both of which lie beside checkpoints:

    converted_models/   a cache beside the checkpoint that was converted. A new copy replaces those that no job is using
    starting_models/    beside the checkpoints of a later stage, which owns these copies and needs them for good

The second holds hard links to the files of the first where it can, so a copy takes its disk space only once.
"""

import fcntl
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

from nemo_rl.base import checksums
from nemo_rl.checkpoint.folder import Checkpoint, sync_to_disk

CONVERTED = "converted_models"
STARTING = "starting_models"

_COPY_NAME = re.compile(r"step_(\d+)-[0-9a-f]{16}")
_UNFINISHED = ".unfinished-"  # begins the name of a folder that is being written or deleted
_WRITER_LOCK = ".lock"  # in a folder of copies
_READER_LOCK = ".in_use"  # in a cached copy


class CachedCopy:
    """A copy in a cache. No job deletes it for as long as this object exists.

    Raises:
        FileNotFoundError: There is no such copy.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        descriptor = os.open(path / _READER_LOCK, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        _lock(descriptor, fcntl.LOCK_SH)
        if not os.path.samestat(os.fstat(descriptor), (path / _READER_LOCK).stat()):  # deleted during the wait
            raise FileNotFoundError(path)


def copy_name(checkpoint: Checkpoint) -> str:
    """The name of a checkpoint's copy. A checkpoint that is saved again under the same name gets another."""
    content = json.dumps([asdict(checkpoint.record), checkpoint.files, checkpoint.checksums], sort_keys=True)
    return f"step_{checkpoint.record.step}-{checksums.of_bytes(content.encode())[:16]}"


def step_of(copy: Path) -> int | None:
    """The step of the checkpoint that a folder is a copy of, or None if it is no copy."""
    match = _COPY_NAME.match(copy.name)
    return int(match[1]) if match and copy.parent.name in (CONVERTED, STARTING) else None


def starting_model(checkpoint: Checkpoint) -> str:
    """The hub id or the folder of the model that a checkpoint was trained from. A copy moves with the checkpoints."""
    recorded = Path(checkpoint.record.starting_model)
    beside = checkpoint.home / STARTING / recorded.name
    return str(beside) if step_of(recorded) is not None and beside.is_dir() else checkpoint.record.starting_model


def open_cached(path: Path) -> CachedCopy | None:
    """Open the cached copy at `path`, if there is one."""
    with suppress(OSError):
        return CachedCopy(path)
    return None


def add_to_cache(path: Path, write: Callable[[Path], None]) -> CachedCopy:
    """Make the cached copy `path` with `write`, which gets a new folder's path, unless another job is quicker.

    Raises:
        OSError: The cache cannot be written.
    """
    with _as_only_writer(path.parent) as (scratch, has_locks):
        if not (path / _READER_LOCK).exists():
            if has_locks:
                _delete_unused(path.parent, scratch)
            write(scratch / path.name)
            (scratch / path.name / _READER_LOCK).touch()
            _publish(scratch / path.name, path)
        return CachedCopy(path)


def keep(copy: Path, home: Path) -> Path:
    """Put a copy into the `starting_models` of `home`, a folder of checkpoints, and return its path there.

    Raises:
        OSError: The folder cannot be written.
    """
    target = home.resolve() / STARTING / copy.name
    if not target.is_dir():
        with _as_only_writer(target.parent) as (scratch, _):
            new = scratch / target.name
            shutil.copytree(copy, new, copy_function=_link_or_copy, ignore=shutil.ignore_patterns(_READER_LOCK))
            new.chmod(new.stat().st_mode | 0o700)  # the source may be read-only, and this folder must be deletable
            _publish(new, target)
    return target


def delete(copy: Path) -> None:
    """Delete a copy, if it exists. It is renamed first, so that a crash cannot leave half of it under its name."""
    with suppress(OSError), _as_only_writer(copy.parent) as (scratch, _):
        copy.rename(scratch / copy.name)


@contextmanager
def _as_only_writer(folder: Path) -> Iterator[tuple[Path, bool]]:
    """Wait for other jobs that write in a folder of copies. Yield a scratch folder, and whether locks work there."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / _WRITER_LOCK).open("a") as lock:
        has_locks = _lock(lock.fileno(), fcntl.LOCK_EX)
        if has_locks:  # so whoever left these has died
            for path in folder.glob(f"{_UNFINISHED}*"):
                shutil.rmtree(path, ignore_errors=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=_UNFINISHED, ignore_cleanup_errors=True) as scratch:
            yield Path(scratch), has_locks


def _delete_unused(cache: Path, scratch: Path) -> None:
    for path in cache.iterdir():
        if _COPY_NAME.fullmatch(path.name):
            with suppress(OSError), (path / _READER_LOCK).open("a") as lock:
                if _lock(lock.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB):
                    shutil.rmtree(path.rename(scratch / path.name))


def _publish(new: Path, target: Path) -> None:
    for path in (*new.rglob("*"), new):
        sync_to_disk(path)
    try:
        new.rename(target)
    except OSError:
        if not target.is_dir():  # otherwise another job has just made the same copy
            raise
    sync_to_disk(target.parent)


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or another user's file
        shutil.copyfile(source, target)


def _lock(descriptor: int, mode: int) -> bool:
    """Take a lock, and return whether that worked. Some network file systems have no locks."""
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        return False
    return True
