"""The exceptions that users see without a traceback."""

import errno
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|Cannot allocate memory|std::bad_alloc", re.IGNORECASE)


class UserError(ValueError):
    """Something the user can put right. The message gives the cause and the remedy."""


class WorkerLost(UserError):
    """A worker died or stalled. A new one may do better."""

    def __init__(self, message: str, role: str, rank: int) -> None:
        super().__init__(message)
        self.role, self.rank = role, rank


class OutOfMemory(UserError):
    """A worker could not allocate, and is still alive."""


class Diverged(UserError):
    """The policy's gradients or logits are no longer finite."""


class Stopped(Exception):
    """A run that was asked to stop has done so. `status` is for the process to exit with.

    `folder` is that of the run, if it can be resumed.
    """

    def __init__(self, message: str, status: int, folder: Path | None) -> None:
        super().__init__(message)
        self.status, self.folder = status, folder


@contextmanager
def explaining_a_full_disk() -> Iterator[None]:
    """Any write may find a disk full, also one that a library makes to its cache or to the temporary folder."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise UserError(
            f"Cannot write {error.filename or 'a file'} ({error.strerror}). Make room, or move logger.log_dir, "
            "data.cache_dir or TMPDIR to another disk."
        ) from error


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, UserError):  # whose advice may speak of memory
        return isinstance(error, OutOfMemory)
    return isinstance(error, MemoryError) or bool(_OUT_OF_MEMORY.search(str(error)))


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that `word` most likely stands for."""
    return get_close_matches(word, list(choices), n=1, cutoff=0)[0]


def first_line(error: BaseException) -> str:
    """A library's exception in one line, to quote inside a message of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
