"""When this process last got a piece of work done. A worker's deadline runs from then."""

import time

_last = time.monotonic()


def advance() -> None:
    global _last
    _last = time.monotonic()


def idle_seconds() -> float:
    return time.monotonic() - _last
