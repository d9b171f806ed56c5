"""Asking a run to save and exit: by SIGTERM, by Ctrl-C, or by the clock."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass


@dataclass(frozen=True)
class Stop:
    """Why a run is to save and exit, and with what status."""

    cause: str
    status: int


class StopRequest:
    def __init__(self, minutes: float | None, owns_process: bool) -> None:
        self._minutes, self._start, self._owns_process = minutes, time.monotonic(), owns_process
        self._signal: signal.Signals | None = None

    def __call__(self) -> Stop | None:
        if self._signal is not None:
            return Stop(self._signal.name, status=128 + self._signal)
        if self._minutes is not None and time.monotonic() - self._start >= 60 * self._minutes:
            return Stop(f"checkpointing.stop_after_minutes={self._minutes:g}", status=0)
        return None

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Ray sets a handler of its own as it starts, so this must come after."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        before = {number: signal.signal(number, self._handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _handle(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = signal.Signals(number)
            _say("\nSaving after this step, then stopping. Ctrl-C again exits at once.\n")
        elif number == signal.SIGINT:  # schedulers repeat SIGTERM, and follow it with SIGKILL when they mean it
            if not self._owns_process:
                raise KeyboardInterrupt
            _say("\nInterrupted.\n" + "\x1b[?25h" * os.isatty(2))  # the progress bar hides the cursor
            os._exit(128 + number)  # every process of the run ends with this one


def _say(text: str) -> None:
    """A handler may have interrupted a write to sys.stderr, and Ctrl-C may have ended the reader of a pipe."""
    with suppress(OSError):
        os.write(2, text.encode())
