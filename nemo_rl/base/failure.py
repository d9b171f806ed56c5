"""A record of a failure in a user's code, such as a reward function or a tool.

Such a failure does not end the run. It is sent between processes as data, printed, and stored in `events.jsonl`.
"""

import asyncio
import traceback
from dataclasses import dataclass
from itertools import dropwhile
from pathlib import Path
from typing import Self

from nemo_rl.base.secrets import redacted
from nemo_rl.errors import first_line

# Values of `Failure.kind` for code that did not return.
TIMED_OUT = "time-out"
CRASHED = "crash"

_MAX_TRACEBACK_CHARACTERS = 10_000
# Files of the frames that lead up to the user's code: this package's, asyncio's and the import system's.
_CALLER_PATHS = (f"{Path(__file__).parents[1]}/", f"{Path(asyncio.__file__).parent}/", "<frozen importlib")


@dataclass(frozen=True)
class Failure:
    cause: str  # follows the code's name in a message, as in "raised KeyError: 'x'"
    kind: str  # shared by failures that differ only in their values, so that each kind is reported once
    traceback: str = ""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describe an exception, with secrets redacted and without the frames that called the user's code.

        The kind is the exception's type and the line that raised it.
        """
        trace = traceback.TracebackException.from_exception(error)
        trace.stack[:] = dropwhile(lambda frame: frame.filename.startswith(_CALLER_PATHS), list(trace.stack))
        kind = type(error).__name__
        if trace.stack:
            kind += f" at {trace.stack[-1].filename}:{trace.stack[-1].lineno}"
        return cls(
            cause=f"raised {redacted(first_line(error)):.300}",
            kind=kind,
            traceback=redacted("".join(trace.format()))[-_MAX_TRACEBACK_CHARACTERS:],
        )


CRASH = Failure("ended its process", CRASHED)
