"""Asking a run to save and exit: by SIGTERM, by Ctrl-C, or by the clock."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.errors import Stopped

_SHOW_CURSOR = "\x1b[?25h"


@dataclass(frozen=True)
class Stop:
    """Why a run is to save and exit, and with what status."""

    cause: str
    status: int


class StopRequest:
    """Call it between steps, to learn whether the run has been asked to stop."""

    def __init__(self, minutes: float | None, owns_process: bool) -> None:
        """The run stops after `minutes`. If it `owns_process`, a second Ctrl-C ends the process and raises nothing."""
        self._minutes = minutes
        self._start = time.monotonic()
        self._owns_process = owns_process
        self._signal: signal.Signals | None = None
        self.is_urgent = False  # whether a second Ctrl-C has asked not to wait for a save

    def __call__(self) -> Stop | None:
        if self._signal is not None:
            return Stop(self._signal.name, status=128 + self._signal)
        if self._minutes is not None and time.monotonic() - self._start >= 60 * self._minutes:
            return Stop(f"checkpointing.stop_after_minutes={self._minutes:g}", status=0)
        return None

    def listening(self) -> AbstractContextManager[None]:
        """Within the block, a signal asks the run to save and stop after its step."""
        return _handling((signal.SIGINT, signal.SIGTERM), self._handle)

    @contextmanager
    def ending_at_once(self, folder: Path | None) -> Iterator[None]:
        """Within the block, SIGTERM unwinds the run as Ctrl-C does, and raises `Stopped` with `folder`.

        That is for when no step is waiting to be saved, such as while workers start.
        """
        was_terminated = False

        def interrupt(number: int, _: object) -> None:
            nonlocal was_terminated
            if not was_terminated:  # a repeated signal must not break off the clean-up
                was_terminated = True
                raise KeyboardInterrupt  # while Ray waits, it lets no other exception out of a signal handler

        try:
            with _handling((signal.SIGTERM,), interrupt):
                yield
        except KeyboardInterrupt:
            if not was_terminated:
                raise
            raise Stopped("Stopped by SIGTERM.", 128 + signal.SIGTERM, folder) from None

    def _handle(self, number: int, _: object) -> None:
        if self._signal is None:
            self._signal = signal.Signals(number)
            _say("\nSaving after this step, then stopping. Ctrl-C again exits at once.\n")
        elif number == signal.SIGINT:  # schedulers repeat SIGTERM, and follow it with SIGKILL when they mean it
            self.is_urgent = True
            if not self._owns_process:
                raise KeyboardInterrupt
            _say("\nInterrupted.\n")
            if os.isatty(2):
                _say(_SHOW_CURSOR)  # which the progress bar has hidden
            os._exit(128 + number)  # every process of the run ends with this one


@contextmanager
def _handling(numbers: Sequence[int], handler: Callable[[int, object], None]) -> Iterator[None]:
    """Handle these signals within the block. Python allows that only in the main thread, so others skip it."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, handler) for number in numbers if is_main}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def _say(text: str) -> None:
    """Write to standard error directly, because a signal handler may have interrupted a write to sys.stderr."""
    with suppress(OSError):  # Ctrl-C may have ended the reader of a pipe
        os.write(2, text.encode())
