"""Scoring groups of completions with weighted functions, in parallel and with a deadline."""

import asyncio
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from nemo_rl.base.streams import warn
from nemo_rl.envs.config import EnvConfig, is_model, short_name
from nemo_rl.envs.rewards.fingerprint import model_digest, object_digest
from nemo_rl.envs.rewards.loading import pickled
from nemo_rl.envs.rewards.process import TIMED_OUT, RewardProcess
from nemo_rl.envs.rewards.remote import Place, RemoteRewardProcess
from nemo_rl.envs.rewards.sources import KeptSources
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call, Failure, Outcome, Score, combine

MAX_DEFAULT_WORKERS = 8
TIMEOUTS_BEFORE_A_CHECK = 3


class Rewards:
    """Each thread drives one process. More of them start only when there is work for them."""

    def __init__(
        self,
        config: EnvConfig,
        columns: Sequence[str],
        objects: Mapping[str, Callable[..., Any]] = {},
        place: Place | None = None,
    ) -> None:
        """Raises unless each function is among `objects` or can be imported, and takes the data's `columns`.

        With `place`, the processes are on other nodes.
        """
        self._functions = {
            name: pickled(f"The reward {short_name(name)}", [objects[name]]) if name in objects else None
            for name in config.functions
        }
        self._digests = {name: object_digest(function) for name, function in objects.items()}
        self._config, self._columns, self._place = config, list(columns), place
        most = 1 if any(map(is_model, config.functions)) else MAX_DEFAULT_WORKERS  # each would load the model
        self._threads = ThreadPoolExecutor(config.num_workers or min(os.cpu_count() or 1, most))
        self._processes: dict[int, RewardProcess | RemoteRewardProcess] = {}
        self._lock, self._closed = threading.Lock(), False
        self._sources = tempfile.TemporaryDirectory(prefix="nemo_rl_rewards_", ignore_cleanup_errors=True)
        # By function: its time-outs since it last answered, a call that it has answered, and why it is given up.
        self._timeouts = Counter[str]()
        self._answered: dict[str, Call] = {}
        self._given_up: dict[str, str] = {}
        self._warned: set[tuple[str, str]] = set()
        try:
            if place:  # this one reads the code, for the others to be given
                with ExitStack() as stack:
                    stack.callback((reader := RewardProcess(self._sources.name)).end)
                    reader.load(self._functions, self._columns)
            self._threads.submit(self._own_process).result()
            self._digests |= {name: model_digest(name) for name in config.functions if is_model(name)}
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._processes.values():
                process.end()
        self._threads.shutdown(cancel_futures=True)
        self._sources.cleanup()

    def code(self) -> dict[str, str]:
        """A digest of each reward model, each function that was given as an object, and each module imported so far."""
        return self._digests | KeptSources(self._sources.name).digests()

    async def score(self, group: Call) -> list[Score]:
        """The scores of the completions of one prompt."""
        if not (names := self._config.functions):
            return [Score()] * len(group.texts)
        calls = (self._outcomes(name, replace(group, seed=group.seed + (n << 20))) for n, name in enumerate(names))
        return combine(dict(zip(names, await asyncio.gather(*calls), strict=True)), self._config.weights)

    async def _outcomes(self, name: str, call: Call) -> list[Outcome]:
        """After a failure, each completion is tried alone, so that one does not cost the others their reward."""
        answer = await asyncio.wrap_future(self._threads.submit(self._call, name, call))
        if not isinstance(answer, Failure):
            return answer
        if len(call.texts) == 1:
            return [Outcome(answer)]
        singly = await asyncio.gather(*(self._outcomes(name, call.only(n)) for n in range(len(call.texts))))
        outcomes = [outcome for (outcome,) in singly]
        if not any(isinstance(outcome.value, Failure) for outcome in outcomes):  # so no sample will show it
            message = f"env.reward={name} {answer.cause} for a group, but scored each of its completions alone."
            self._warn_once(name, answer.kind, f"{message} ({answer.kind})")
        return outcomes

    def _warn_once(self, name: str, kind: str, message: str) -> None:
        with self._lock:
            if (name, kind) not in self._warned:
                self._warned.add((name, kind))
                warn(message)

    def _call(self, name: str, call: Call) -> list[Outcome] | Failure:
        if name in self._given_up:
            raise UserError(self._given_up[name])
        answer = self._own_process().call(name, call, self._config.timeout_seconds)
        if isinstance(answer, Failure) and answer.kind == TIMED_OUT:
            self._after_timeout(name, call)
        else:
            self._answered[name] = call.only(0)
            self._timeouts[name] = 0
        return answer

    def _after_timeout(self, name: str, call: Call) -> None:
        """Completions may well make a function hang. One that hangs on what it has answered before is broken."""
        seconds = self._config.timeout_seconds
        self._warn_once(name, TIMED_OUT, f"env.reward={name} did not return within env.timeout_seconds={seconds:g}.")
        with self._lock:
            self._timeouts[name] += 1
            if self._timeouts[name] != TIMEOUTS_BEFORE_A_CHECK:
                return
        harmless = self._answered.get(name) or call.emptied()
        answer = self._own_process().call(name, harmless, seconds)
        self._timeouts[name] = 0
        if isinstance(answer, Failure) and answer.kind == TIMED_OUT:
            tried = "a completion that it had scored before" if name in self._answered else "an empty completion"
            self._given_up[name] = (
                f"env.reward={name} hangs: it did not return within env.timeout_seconds={seconds:g} in "
                f"{TIMEOUTS_BEFORE_A_CHECK} calls in a row, nor for {tried}. Check it, or raise that key."
            )
            raise UserError(self._given_up[name])

    def _own_process(self) -> RewardProcess | RemoteRewardProcess:
        with self._lock:
            if self._closed:
                raise RuntimeError("the rewards are closed")
            if (process := self._processes.get(threading.get_ident())) and process.alive:
                return process
            folder = self._sources.name
            process = RemoteRewardProcess(self._place, folder) if self._place else RewardProcess(folder)
            self._processes[threading.get_ident()] = process
        try:
            process.load(self._functions, self._columns)
        except BaseException:
            process.end()
            raise
        return process
