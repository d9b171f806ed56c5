"""Calling reward functions in the caller's process, for `cluster.runtime=local`.

The functions are not copied and have no time limit, so a debugger can stop in them. They run one call at a time on a
thread of their own, which keeps the rollouts' event loop free.
"""

import asyncio
import signal
import sys
import threading
from bdb import BdbQuit
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from queue import SimpleQueue
from typing import Any

from nemo_rl.base.failure import CRASH, Failure
from nemo_rl.envs.config import MATH, is_model
from nemo_rl.envs.rewards.functions import Outcome, RewardFunction, load_reward
from nemo_rl.envs.seeding import restoring_global_generators, seed_global_generators
from nemo_rl.errors import Stopped, UserError
from nemo_rl.rollouts.scores import Call
from nemo_rl.runtime.user_code import SourceSnapshot, UserImporter

_CLOSE_WAIT_SECONDS = 1  # for a call that is under way. It may hang, or be stopped in a debugger


class InProcessRewards:
    """Runs the functions of `env.reward` in this process. The sources that it imports are recorded in `snapshot`."""

    def __init__(self, snapshot: SourceSnapshot) -> None:
        self._importer = UserImporter(snapshot)
        self._event_loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._functions: dict[str, RewardFunction] = {}
        self._jobs = SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]()
        self._stop_error: Exception | None = None  # once it is set, no more of the user's code runs
        # A daemon, unlike a ThreadPoolExecutor's thread, lets Python exit after Ctrl-C while a function hangs.
        self._thread = threading.Thread(target=self._run_jobs, name="rewards", daemon=True)
        self._thread.start()

    def load(self, names: Sequence[str], objects: Mapping[str, Callable[..., Any]], columns: Sequence[str]) -> None:
        """Import the functions that are not among `objects`. Raises UserError as `RewardProcess.load` does."""
        self._submit(partial(self._load, names, objects, columns)).result()

    def submit(self, name: str, call: Call) -> Future[list[Outcome] | Failure]:
        """Queue a call of one function."""
        return self._submit(partial(self._call, name, call))

    def close(self) -> None:
        """Fail the queued calls, and undo the imports of the user's code."""
        self._stop_error = RuntimeError("the rewards are closed")
        self._jobs.put(None)
        self._thread.join(_CLOSE_WAIT_SECONDS)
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

    def _run_jobs(self) -> None:
        with self._event_loop:
            asyncio.set_event_loop(self._event_loop.get_loop())  # for functions that call `get_event_loop`
            for future, job in iter(self._jobs.get, None):
                if future.set_running_or_notify_cancel():
                    self._run_job(future, job)

    def _run_job(self, future: Future[Any], job: Callable[[], Any]) -> None:
        if not self._stop_error:
            try:
                with self._importer.active():
                    future.set_result(job())
                return
            except BdbQuit as error:
                self._stop_error = error
            except KeyboardInterrupt:  # raised as it is, it would break the event loop that waits for the future
                self._stop_error = Stopped("Interrupted.", 128 + signal.SIGINT, None)
            except Exception as error:
                future.set_exception(error)
                return
        future.set_exception(self._stop_error)

    def _load(self, names: Sequence[str], objects: Mapping[str, Callable[..., Any]], columns: Sequence[str]) -> None:
        try:
            with restoring_global_generators():  # the user's file may seed them at its top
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
