"""Standard output and error: writing to them never fails, and users' text cannot steer the terminal."""

import io
import re
import sys
from functools import partial

from nemo_rl.base.secrets import redacted

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
notes: list[str] = []  # all that `note` was told, so that a cache can repeat those of its data


def printable(text: str, keep: str = "") -> str:
    """With secrets redacted, and with control characters spelt out, except those in `keep`."""
    return _CONTROL.sub(lambda match: match[0] if match[0] in keep else repr(match[0])[1:-1], redacted(text))


def say(line: str) -> None:
    """Print one line, which may hold users' text or the names of their files."""
    print(printable(line), flush=True)


def warn(message: str) -> None:
    say(f"Warning: {message}")


def note(message: str) -> None:
    """Say how a file is being read."""
    notes.append(message)
    print(printable(f"Note: {message}"), file=sys.stderr)


def drop_unwritable_output() -> None:
    """A line that cannot be printed must not end training. Ctrl-C ends `tee` too, and a log's disk can fill up."""
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        if type(file := getattr(buffer, "raw", buffer)) is io.FileIO:
            file.write = partial(_write, file)  # type: ignore[method-assign]


def _write(file: io.FileIO, data: bytes) -> int:
    try:
        return io.FileIO.write(file, data)
    except OSError:
        return len(data)
