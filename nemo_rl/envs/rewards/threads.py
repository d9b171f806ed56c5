"""The threads on which the rewards `code` and `judge` wait for their sandboxes and requests."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


class BoundedThreads:
    """Runs jobs in order, at most `limit` at once. It needs no closing, because a thread ends when no job is waiting.

    Unlike those of a `ThreadPoolExecutor`, the threads are daemons, so Ctrl-C does not wait for a slow request.
    """

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._lock = threading.Lock()
        self._waiting = deque[tuple[Future[Any], Callable[[], Any]]]()
        self._running = 0

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        with self._lock:
            self._waiting.append((future, job))
            if self._running < self.limit:
                threading.Thread(target=self._work, name="built-in reward", daemon=True).start()
                self._running += 1
        return future

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._running -= 1
                    return
                future, job = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except Exception as error:
                    future.set_exception(error)


def finished[T](result: T) -> Future[T]:
    """Return a future that has its result already."""
    future = Future[T]()
    future.set_result(result)
    return future
