"""Measuring what all processes of the sandbox use together: time, memory and files."""

import os
import time
from contextlib import suppress

WORK_FOLDER = "/tmp"  # the only place that can be written to
WALL_TIME_FACTOR = 30  # however busy the machine is, a program ends after this many times its time limit
MAX_FILES = 10_000

_LONGEST_IDLE_SECONDS = 0.2  # a longer gap between two measurements means that the supervisor itself was held up
_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
# Fields of /proc/PID/stat, counted from the one after the command's name.
_STATE, _USER_TICKS, _SYSTEM_TICKS, _RESIDENT_PAGES = 0, 11, 12, 21


class Usage:
    """Call `exceeded` every few milliseconds.

    A program is charged for the time in which it computes or sleeps, and not for the time in which it waits for a core
    or for the disk. So a busy machine does not change the result.
    """

    def __init__(self, seconds: float, memory_bytes: int) -> None:
        self._max_seconds = seconds
        self._max_memory_bytes = memory_bytes
        self._started = self._last_measured = time.monotonic()
        self._ticks_by_process: dict[str, int] = {}
        self._seconds = 0.0

    def exceeded(self) -> str | None:
        """Measure, and return the name of a limit that has been passed."""
        ticks_before = sum(self._ticks_by_process.values())
        is_idle = True
        resident_bytes = {}
        for process in os.listdir("/proc"):
            if process.isdigit() and process != "1":
                with suppress(OSError, IndexError, ValueError):  # it has just ended
                    totals = _stat(process)
                    self._ticks_by_process[process] = int(totals[_USER_TICKS]) + int(totals[_SYSTEM_TICKS])
                    threads = _thread_stats(process)
                    is_idle &= not any(thread[_STATE] in b"RD" for thread in threads)
                    resident_bytes[process] = _PAGE_BYTES * max(int(thread[_RESIDENT_PAGES]) for thread in threads)

        now = time.monotonic()
        computed = (sum(self._ticks_by_process.values()) - ticks_before) / _TICKS_PER_SECOND
        slept = min(now - self._last_measured, _LONGEST_IDLE_SECONDS) if is_idle else 0
        self._seconds += max(computed, slept)
        self._last_measured = now

        if self._seconds > self._max_seconds or now - self._started > WALL_TIME_FACTOR * max(self._max_seconds, 1):
            return "time"
        # Resident sizes count a page that forked processes share several times. The exact figure is slower to get.
        if sum(resident_bytes.values()) > self._max_memory_bytes:
            exact = sum(_proportional_bytes(process) or resident for process, resident in resident_bytes.items())
            if exact > self._max_memory_bytes:
                return "memory"
        folder = os.statvfs(WORK_FOLDER)
        if folder.f_bfree == 0 or folder.f_files - folder.f_ffree > MAX_FILES:
            return "files"
        return None


def _stat(path: str) -> list[bytes]:
    with open(f"/proc/{path}/stat", "rb") as file:
        return file.read().rpartition(b")")[2].split()


def _thread_stats(process: str) -> list[list[bytes]]:
    stats = []
    for thread in os.listdir(f"/proc/{process}/task"):
        with suppress(OSError):
            stats.append(_stat(f"{process}/task/{thread}"))
    return stats


def _proportional_bytes(process: str) -> int | None:
    """Return a process's memory, with shared pages divided among their users. None if the process hides it."""
    with suppress(OSError), open(f"/proc/{process}/smaps_rollup") as file:
        for line in file:
            if line.startswith("Pss:"):
                return 1024 * int(line.split()[1])
    return None
