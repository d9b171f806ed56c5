"""Scoring groups of completions with weighted functions, in parallel and with a deadline."""

import math
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace

from nemo_rl.envs.config import EnvConfig, short_name
from nemo_rl.envs.functions import Call, Failure, Outcome
from nemo_rl.envs.process import RewardProcess

MAX_DEFAULT_WORKERS = 8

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
        return self._own_process().call(name, call, self._config.timeout_seconds)

    def _own_process(self) -> RewardProcess:
        with self._lock:
            if self._closed:
                raise RuntimeError("the rewards are closed")
            if (process := self._processes.get(threading.get_ident())) and process.alive:
                return process
            process = self._processes[threading.get_ident()] = RewardProcess()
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
        scores.append(Score(reward, {short_name(n): v for n, v in numbers.items()}, next(iter(failures), None)))
    return scores
