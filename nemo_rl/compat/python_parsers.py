"""What the file readers need from the `csv`, `json` and `pickle` modules, and Python 3.12 has no public way to get."""

import csv
import json
import pickle
from collections.abc import Iterator
from typing import Any


def is_field_too_large(error: csv.Error) -> bool:
    """Whether a cell is over `csv.field_size_limit()`. All errors of `csv` have one class, and no attributes."""
    return "field limit" in str(error)


def is_unterminated_string(error: json.JSONDecodeError) -> bool:
    """Whether the text ends inside a string. The error's position is the string's start, so only the message tells."""
    return error.msg.startswith("Unterminated")


class SteppedUnpickler(pickle._Unpickler):
    """An unpickler that runs one opcode at a time, so that the caller can take finished values off its stack.

    The public unpickler, written in C, can only return the whole object. The base class is its private Python twin.
    """

    stack: list[Any]  # the values since the last MARK opcode
    metastack: list[list[Any]]  # the stacks that MARK opcodes have set aside, outermost first

    def steps(self: Any, memo: dict[int, Any]) -> Iterator[bytes]:
        """Yield each opcode before running it. At the end, the unpickled object is on top of `stack`.

        `memo` receives the values that later opcodes may refer back to. Raises EOFError if the pickle is incomplete.
        """
        # The set-up of `pickle._Unpickler.load`.
        self._unframer = pickle._Unframer(self._file_read, self._file_readline)  # type: ignore[attr-defined]
        self.read = self._unframer.read
        self.readinto = self._unframer.readinto
        self.readline = self._unframer.readline
        self.metastack = []
        self.stack = []
        self.append = self.stack.append
        self.memo = memo
        while (opcode := self.read(1)) != pickle.STOP:
            if not opcode:
                raise EOFError("it is cut short")
            yield opcode
            self.dispatch[opcode[0]](self)
