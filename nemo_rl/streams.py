"""Standard output and error that outlive their reader."""

import io
import sys
from collections.abc import Callable
from functools import partial


def drop_unread_output() -> None:
    """Ctrl-C ends `tee` too, and a line that cannot be printed must not undo the save that follows."""
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        if type(file := getattr(buffer, "raw", buffer)) is io.FileIO:
            file.write = partial(_write, partial(io.FileIO.write, file))  # type: ignore[method-assign]


def _write(write: Callable[[bytes], int], data: bytes) -> int:
    try:
        return write(data)
    except BrokenPipeError:
        return len(data)
