"""Calling reward functions in the caller's process, for `cluster.runtime=local`.

The functions are not copied and have no time limit, so a debugger can stop in them. They run one call at a time, and
never on the rollouts' event loop. Where possible they run on the thread that waits for the rollouts. That is usually
the main thread, so a function can use signals, as math-verify does, and seeding it cannot disturb a training step.
"""

import asyncio
import signal
import sys
import threading
import time
from bdb import BdbQuit
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakSet

from nemo_rl.base.failure import CRASH, Failure
from nemo_rl.base.seeding import restoring_global_generators, seed_global_generators
from nemo_rl.envs.names import MATH, is_model
from nemo_rl.envs.rewards.functions import Outcome, RewardFunction, load_reward
from nemo_rl.errors import Stopped, UserError
from nemo_rl.rollouts.scores import Call
from nemo_rl.runtime.user_code import SourceSnapshot, UserImporter

_CLOSE_WAIT_SECONDS = 1  # how long `close` waits for a running call, which may hang or be in a debugger
_CLOSED = "the rewards are closed"


class CallQueue:
    """Runs the in-process calls of any number of `InProcessRewards`, one at a time.

    Args:
        on_waiting_thread: Run the calls inside `wait_for_any`, and not on a background thread.
    """

    def __init__(self, on_waiting_thread: bool) -> None:
        self.event_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)  # for `async` functions
        # A thread that is running an event loop, as a notebook's is, could not run `async` functions.
        self._runs_in_background = not on_waiting_thread or _is_in_event_loop()
        self._jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()  # None only wakes the reader
        self._watched = WeakSet[Future[Any]]()  # futures that put a None into `_jobs` when they are done
        self._stop_error: Exception | None = None  # once it is set, no more of the user's code runs
        self._users = 0
        self._thread: threading.Thread | None = None

    def acquire(self) -> None:
        """Register a user, which must call `release` when it is done."""
        self._users += 1
        if self._runs_in_background and not self._thread:
            # A daemon, unlike a ThreadPoolExecutor's thread, lets Python exit after Ctrl-C while a function hangs.
            self._thread = threading.Thread(target=self._run_in_background, name="rewards", daemon=True)
            self._thread.start()

    def release(self) -> None:
        """After the last user's release, the queue runs no more calls."""
        self._users -= 1
        if self._users:
            return
        self._stop_error = RuntimeError(_CLOSED)
        self._jobs.put(None)
        if self._thread:
            self._thread.join(_CLOSE_WAIT_SECONDS)
        else:
            self._run_until_released()

    def submit[T](self, job: Callable[[], T]) -> Future[T]:
        if self._stop_error:
            raise self._stop_error
        future = Future[T]()
        self._jobs.put((future, job))
        return future

    def wait_for_any(self, futures: Collection[Future[Any]], timeout_seconds: float | None) -> None:
        """Wait until one of `futures` is done. Without a background thread, run the queued calls meanwhile."""
        if self._runs_in_background or not self._users:
            wait(futures, timeout_seconds, FIRST_COMPLETED)
            return
        for future in futures:
            if future not in self._watched:
                self._watched.add(future)
                future.add_done_callback(lambda _: self._jobs.put(None))
        deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        while futures and not any(future.done() for future in futures):
            try:
                queued = self._jobs.get(timeout=None if deadline is None else max(0, deadline - time.monotonic()))
            except Empty:
                return
            if queued:
                self._run_job(*queued)

    def _run_in_background(self) -> None:
        asyncio.set_event_loop(self.event_loop.get_loop())  # for functions that call `get_event_loop`
        self._run_until_released()

    def _run_until_released(self) -> None:
        while self._users or not self._jobs.empty():
            queued = self._jobs.get()
            if queued:
                self._run_job(*queued)
        self.event_loop.close()

    def _run_job(self, future: Future[Any], job: Callable[[], Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            if self._stop_error:
                raise self._stop_error
            future.set_result(job())
        except BdbQuit as error:
            self._stop_error = error
            future.set_exception(error)
        except Exception as error:
            future.set_exception(error)
        except KeyboardInterrupt:
            # A KeyboardInterrupt in the future would break the event loop that waits for it.
            self._stop_error = Stopped("Interrupted.", 128 + signal.SIGINT, None)
            future.set_exception(self._stop_error)
            if not self._thread:
                raise


class InProcessRewards:
    """Runs the functions of `env.reward` in this process.

    Args:
        snapshot: Records the sources of the modules that are imported.
        queue: Runs the calls.
    """

    def __init__(self, snapshot: SourceSnapshot, queue: CallQueue) -> None:
        self._importer = UserImporter(snapshot)
        self._functions: dict[str, RewardFunction] = {}
        self._is_closed = False
        self._queue = queue
        queue.acquire()

    def load(self, names: Mapping[str, str], objects: Mapping[str, Callable[..., Any]], columns: Sequence[str]) -> None:
        """Import the functions that are not among `objects`. Raises UserError as `RewardProcess.load` does."""
        loaded = self._submit(partial(self._load, names, objects, columns))
        self._queue.wait_for_any([loaded], timeout_seconds=None)
        loaded.result()

    def submit(self, name: str, call: Call) -> Future[list[Outcome] | Failure]:
        """Queue a call of one function."""
        return self._submit(partial(self._call, name, call))

    def close(self) -> None:
        """Run no more calls, and undo the imports of the user's code."""
        self._is_closed = True
        self._queue.release()
        self._importer.close()
        symbolic = sys.modules.get("nemo_rl.envs.math.symbolic")  # not imported here, because SymPy is slow to load
        if symbolic:
            symbolic.end_idle_processes()

    def _submit[T](self, job: Callable[[], T]) -> Future[T]:
        def with_user_imports() -> T:
            if self._is_closed:
                raise RuntimeError(_CLOSED)
            with self._importer.active():
                return job()

        return self._queue.submit(with_user_imports)

    def _load(
        self, names: Mapping[str, str], objects: Mapping[str, Callable[..., Any]], columns: Sequence[str]
    ) -> None:
        try:
            with restoring_global_generators():  # the user's file may seed the generators on import
                for name in names:
                    function = objects[name] if name in objects else load_reward(names[name], self._importer)
                    self._functions[name] = RewardFunction(name, function, columns, self._queue.event_loop)
        except SystemExit:
            raise UserError(f"Importing env.reward={','.join(names)} {CRASH.cause}.") from None

    def _call(self, name: str, call: Call) -> list[Outcome] | Failure:
        with ExitStack() as stack:
            if name != MATH and not is_model(name):  # these two draw no random numbers
                stack.enter_context(restoring_global_generators())
                seed_global_generators(call.seed, seed_gpus=False)  # the GPUs' generators are the policy's
            try:
                return self._functions[name](call)
            except (KeyboardInterrupt, Exception):
                raise
            except BaseException:  # such as SystemExit, which would have ended a reward process
                return CRASH


def _is_in_event_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
