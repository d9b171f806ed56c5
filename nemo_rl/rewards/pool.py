"""Scoring groups of completions with weighted functions, in parallel and with a deadline."""

import math
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from nemo_rl.base.streams import warn
from nemo_rl.errors import UserError
from nemo_rl.rewards.config import EnvConfig, short_name
from nemo_rl.rewards.functions import MAX_REWARD, Call, Failure, Outcome
from nemo_rl.rewards.process import RewardProcess
from nemo_rl.rewards.sources import KeptSources

MAX_DEFAULT_WORKERS = 8
TIMEOUTS_BEFORE_A_CHECK = 3

type Answer = list[Outcome] | Failure


@dataclass(frozen=True)
class Score:
    reward: float  # NaN if scoring failed
    parts: dict[str, float]  # before their weights, from the functions that gave a number
    failure: str | None


class Rewards:
    """Each thread drives one process. More of them start only when there is work for them."""

    def __init__(self, config: EnvConfig, columns: Sequence[str]) -> None:
        """Raises unless each function can be imported, and called with the data's `columns`."""
        self._config, self._columns = config, list(columns)
        self._threads = ThreadPoolExecutor(config.num_workers or min(os.cpu_count() or 1, MAX_DEFAULT_WORKERS))
        self._processes: dict[int, RewardProcess] = {}
        self._lock, self._closed = threading.Lock(), False
        self._sources = tempfile.TemporaryDirectory(prefix="nemo_rl_rewards_", ignore_cleanup_errors=True)
        # By function: its time-outs since it last answered, a call that it has answered, and why it is given up.
        self._timeouts = Counter[str]()
        self._answered: dict[str, Call] = {}
        self._given_up: dict[str, str] = {}
        self._warned: set[str] = set()
        try:
            self._threads.submit(self._own_process).result()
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
        """A digest of each of the user's modules that the functions have imported so far."""
        return KeptSources(self._sources.name).digests()

    def submit(self, group: Call) -> Callable[[], list[Score]]:
        """Start to score the completions of one prompt. The result waits for their scores."""
        calls = {
            name: self._threads.submit(self._whole_or_singly, name, replace(group, seed=group.seed + (number << 20)))
            for number, name in enumerate(self._config.reward)
        }
        return lambda: _combine({name: _outcomes(call.result()) for name, call in calls.items()}, self._config.weights)

    def _whole_or_singly(self, name: str, group: Call) -> list[Answer | Future[Answer]]:
        """After a failure, each completion is tried alone, so that one does not cost the others their reward."""
        answer = self._call(name, group)
        if not isinstance(answer, Failure) or len(group.texts) == 1:
            return [answer]
        return [
            self._threads.submit(self._call, name, replace(group, texts=[text], tokens=[tokens], seed=group.seed + n))
            for n, (text, tokens) in enumerate(zip(group.texts, group.tokens, strict=True))
        ]

    def _call(self, name: str, call: Call) -> Answer:
        if name in self._given_up:
            raise UserError(self._given_up[name])
        answer = self._own_process().call(name, call, self._config.timeout_seconds)
        if isinstance(answer, Failure) and answer.timed_out:
            self._after_timeout(name, call)
        else:
            self._answered[name] = replace(call, texts=call.texts[:1], tokens=call.tokens[:1])
            self._timeouts[name] = 0
        return answer

    def _after_timeout(self, name: str, call: Call) -> None:
        """Completions may well make a function hang. One that hangs on what it has answered before is broken."""
        seconds = self._config.timeout_seconds
        with self._lock:
            if name not in self._warned:
                self._warned.add(name)
                warn(f"env.reward={name} did not return within env.timeout_seconds={seconds:g}.")
            self._timeouts[name] += 1
            if self._timeouts[name] != TIMEOUTS_BEFORE_A_CHECK:
                return
        harmless = self._answered.get(name) or replace(call, texts=[""], tokens=[call.tokens[0][-1:]])
        answer = self._own_process().call(name, harmless, seconds)
        self._timeouts[name] = 0
        if isinstance(answer, Failure) and answer.timed_out:
            tried = "a completion that it had scored before" if name in self._answered else "an empty completion"
            self._given_up[name] = (
                f"env.reward={name} hangs: it did not return within env.timeout_seconds={seconds:g} in "
                f"{TIMEOUTS_BEFORE_A_CHECK} calls in a row, nor for {tried}. Check it, or raise that key."
            )
            raise UserError(self._given_up[name])

    def _own_process(self) -> RewardProcess:
        with self._lock:
            if self._closed:
                raise RuntimeError("the rewards are closed")
            if (process := self._processes.get(threading.get_ident())) and process.alive:
                return process
            process = self._processes[threading.get_ident()] = RewardProcess(self._sources.name)
        try:
            process.load(self._config.reward, self._columns)
        except BaseException:
            process.end()
            raise
        return process


def _outcomes(answers: Sequence[Answer | Future[Answer]]) -> list[Outcome]:
    done = [answer.result() if isinstance(answer, Future) else answer for answer in answers]
    return [outcome for answer in done for outcome in ([answer] if isinstance(answer, Failure) else answer)]


def _combine(outcomes: Mapping[str, Sequence[Outcome]], weights: Mapping[str, float]) -> list[Score]:
    """A function that gives a whole group None does not apply to its prompt. Any other None is a failure."""
    applying = {name: own for name, own in outcomes.items() if any(value is not None for value in own)} or outcomes
    scores = []
    for values in zip(*applying.values(), strict=True):
        given = dict(zip(applying, values, strict=True))
        numbers = {name: value for name, value in given.items() if isinstance(value, float)}
        failures = [
            f"env.reward={name} {value.cause if value else 'returned None'}"
            for name, value in given.items()
            if not isinstance(value, float)
        ]
        reward = math.nan if failures else sum(weights[name] * value for name, value in numbers.items())
        if abs(reward) > MAX_REWARD:
            reward, failures = math.nan, [f"env.reward_weights make the reward {reward:g}"]
        scores.append(Score(reward, {short_name(n): v for n, v in numbers.items()}, next(iter(failures), None)))
    return scores
