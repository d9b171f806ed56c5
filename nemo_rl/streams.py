"""Standard output and error that outlive their reader."""

import io
import sys
from functools import partial


def drop_unread_output() -> None:
    """Ctrl-C ends `tee` too, and a line that cannot be printed must not undo the save that follows."""
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        if type(file := getattr(buffer, "raw", buffer)) is io.FileIO:
            file.write = partial(_write, file)  # type: ignore[method-assign]


def _write(file: io.FileIO, data: bytes) -> int:
    try:
        return io.FileIO.write(file, data)
    except BrokenPipeError:
        return len(data)
