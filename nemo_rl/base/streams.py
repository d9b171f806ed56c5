"""Safe printing: no secret is shown, a user's or a model's text cannot control the terminal, and no write fails."""

import io
import re
import sys
from functools import partial

from nemo_rl.base.secrets import redacted

_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
# Every message that `note` has printed. The data cache stores its data's notes, and prints them again on a hit.
notes: list[str] = []


def printable(text: str, keep: str = "") -> str:
    """Redact the secrets in a text, and escape its control characters, except those in `keep`."""

    def escape(match: re.Match[str]) -> str:
        character = match[0]
        return character if character in keep else repr(character).strip("'")

    return _CONTROL_CHARACTER.sub(escape, redacted(text))


def say(line: str) -> None:
    """Print one line, which may contain a user's text or file names."""
    print(printable(line), flush=True)


def warn(message: str) -> None:
    """Print a one-line warning to stdout."""
    say(f"Warning: {message}")


def note(message: str) -> None:
    """Tell the user, on stderr, how a data file is being read."""
    notes.append(message)
    print(printable(f"Note: {message}"), file=sys.stderr)


def drop_unwritable_output() -> None:
    """From now on, silently discard what cannot be written to stdout or stderr.

    A line that cannot be printed must not end training. Ctrl-C also ends a `tee` that the output is piped to, and the
    disk of a log file can fill up.
    """
    for stream in (sys.stdout, sys.stderr):
        buffer = getattr(stream, "buffer", None)
        file = getattr(buffer, "raw", buffer)  # an unbuffered stream has no `raw`
        if type(file) is io.FileIO:
            file.write = partial(_write_or_discard, file)  # type: ignore[method-assign]


def _write_or_discard(file: io.FileIO, data: bytes) -> int:
    try:
        return io.FileIO.write(file, data)
    except OSError:
        return len(data)
