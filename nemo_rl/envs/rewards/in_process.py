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
from nemo_rl.envs.names import MATH, is_model
from nemo_rl.envs.rewards.functions import Outcome, RewardFunction, load_reward
from nemo_rl.envs.seeding import restoring_global_generators, seed_global_generators
from nemo_rl.errors import Stopped, UserError
from nemo_rl.rollouts.scores import Call
from nemo_rl.runtime.user_code import SourceSnapshot, UserImporter

_CLOSE_WAIT_SECONDS = 1  # how long `close` waits for a running call, which may hang or be in a debugger


class InProcessRewards:
    """Runs the functions of `env.reward` in this process.

    Args:
        snapshot: Records the sources of the modules that are imported.
        on_waiting_thread: Run the calls inside `wait_for_any`, and not on a background thread.
    """

    def __init__(self, snapshot: SourceSnapshot, on_waiting_thread: bool) -> None:
        self._importer = UserImporter(snapshot)
        self._event_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._functions: dict[str, RewardFunction] = {}
        self._jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()  # None only wakes the reader
        self._watched = WeakSet[Future[Any]]()  # futures that put a None into `_jobs` when they are done
        self._stop_error: Exception | None = None  # once it is set, no more of the user's code runs
        self._is_closed = False
        self._thread = None
        # A thread that is running an event loop, as a notebook's is, could not run `async` functions.
        if not on_waiting_thread or _is_in_event_loop():
            # A daemon, unlike a ThreadPoolExecutor's thread, lets Python exit after Ctrl-C while a function hangs.
            self._thread = threading.Thread(target=self._run_in_background, name="rewards", daemon=True)
            self._thread.start()

    def load(self, names: Sequence[str], objects: Mapping[str, Callable[..., Any]], columns: Sequence[str]) -> None:
        """Import the functions that are not among `objects`. Raises UserError as `RewardProcess.load` does."""
        loaded = self._submit(partial(self._load, names, objects, columns))
        self.wait_for_any([loaded], timeout_seconds=None)
        loaded.result()

    def submit(self, name: str, call: Call) -> Future[list[Outcome] | Failure]:
        """Queue a call of one function."""
        return self._submit(partial(self._call, name, call))

    def wait_for_any(self, futures: Collection[Future[Any]], timeout_seconds: float | None) -> None:
        """Wait until one of `futures` is done. Without a background thread, run the queued calls meanwhile."""
        if self._thread:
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

    def close(self) -> None:
        """Run no more calls, and undo the imports of the user's code."""
        self._is_closed = True
        self._stop_error = RuntimeError("the rewards are closed")
        self._jobs.put(None)
        if self._thread:
            self._thread.join(_CLOSE_WAIT_SECONDS)
        else:
            self._run_until_closed()
        self._importer.close()
        symbolic = sys.modules.get("nemo_rl.envs.math.symbolic")  # not imported here, because SymPy is slow to load
        if symbolic:
            symbolic.end_idle_processes()

    def _submit[T](self, job: Callable[[], T]) -> Future[T]:
        if self._stop_error:
            raise self._stop_error
        future = Future[T]()
        self._jobs.put((future, job))
        return future

    def _run_in_background(self) -> None:
        asyncio.set_event_loop(self._event_loop.get_loop())  # for functions that call `get_event_loop`
        self._run_until_closed()

    def _run_until_closed(self) -> None:
        while not (self._is_closed and self._jobs.empty()):
            queued = self._jobs.get()
            if queued:
                self._run_job(*queued)
        self._event_loop.close()

    def _run_job(self, future: Future[Any], job: Callable[[], Any]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            if self._stop_error:
                raise self._stop_error
            with self._importer.active():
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

    def _load(self, names: Sequence[str], objects: Mapping[str, Callable[..., Any]], columns: Sequence[str]) -> None:
        try:
            with restoring_global_generators():  # the user's file may seed the generators on import
                for name in names:
                    function = objects[name] if name in objects else load_reward(name, self._importer)
                    self._functions[name] = RewardFunction(name, function, columns, self._event_loop)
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
