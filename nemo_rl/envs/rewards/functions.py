"""Calling one reward function: the math grader, or a user's. This runs in a reward process."""

import asyncio
import importlib
import inspect
from collections import defaultdict
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from nemo_rl.envs.config import MATH, is_model
from nemo_rl.envs.rewards.loading import load_reward, seed_libraries
from nemo_rl.envs.rewards.sources import KeptSources
from nemo_rl.errors import UserError, first_line
from nemo_rl.rollouts.scores import MAX_REWARD, Call, Failure, Outcome, storable

# Not lists, so a function that goes through all of its `**columns` gets them only if its code names them.
_ON_REQUEST = ("trainer_state", "log_extra", "log_metric")
_AT_START = {"global_step": 0, "max_steps": 1, "epoch": 0.0, "num_train_epochs": 1, "is_world_process_zero": True}


@dataclass
class _Logged:
    """What one call has told TRL's two callbacks."""

    extra: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        self.extra[str(column)] += map(storable, [values] if isinstance(values, str) else values)

    def log_metric(self, name: str, value: float) -> None:
        if not hasattr(value, "__float__"):
            raise TypeError(f"log_metric takes one number, not {value!r:.80}")
        self.metrics[str(name)].append(float(value))


class Function:
    def __init__(
        self, name: str, payload: bytes | None, columns: Sequence[str], loop: asyncio.Runner, sources: KeptSources
    ) -> None:
        """Raises unless it can be called with the data's `columns`."""
        self._name, self._columns, self._loop = name, columns, loop
        if name == MATH:
            self._function = importlib.import_module("nemo_rl.envs.math.grader").math_reward
            return
        if is_model(name):  # which imports torch
            self._function, code = importlib.import_module("nemo_rl.envs.rewards.model").RewardModel(name), ""
        else:
            self._function, code = load_reward(name, payload, sources)
        signature = inspect.signature(self._function)
        given = list(self._arguments(Call("", None, {}, [], []), _Logged()))
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        offered = [key for key in given if key in columns or key not in _ON_REQUEST or key in code]
        self._wanted = [key for key in given if key in signature.parameters or (takes_all and key in offered)]
        try:
            signature.bind(**dict.fromkeys(self._wanted))
        except TypeError as error:
            raise UserError(
                f"env.reward={name} cannot be called: {error}. It is given, by keyword: {', '.join(given)}."
            ) from None

    def __call__(self, call: Call) -> list[Outcome] | Failure:
        seed_libraries(call.seed)
        try:
            results = self._results(call, logged := _Logged())
        except Exception as error:
            return Failure.of(error)
        if results is None:  # the function does not apply to this prompt
            results = [None] * len(call.texts)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(call.texts):
            raise UserError(
                f"env.reward={self._name} must return a list with one number per completion, but for "
                f"{len(call.texts)} it returned {results!r:.80}."
            )
        if odd := [column for column, values in logged.extra.items() if len(values) != len(results)]:
            raise UserError(f"env.reward={self._name} must give log_extra one value per completion, for {odd[0]!r}.")
        metrics = {name: sum(values) / len(values) for name, values in logged.metrics.items()}
        return [
            Outcome(self._value(result), {column: values[n] for column, values in logged.extra.items()}, metrics)
            for n, result in enumerate(results)
        ]

    def _results(self, call: Call, logged: _Logged) -> Any:
        if self._name == MATH:
            responses = [call.opened + text for text in call.texts]
            return self._function(responses, str(call.answer), logged.log_extra, call.cut_off)
        arguments = self._arguments(call, logged)
        result = self._function(**{key: arguments[key] for key in self._wanted})
        return self._loop.run(result) if inspect.iscoroutine(result) else result

    def _arguments(self, call: Call, logged: _Logged) -> dict[str, Any]:
        plain, count = isinstance(call.prompt, str), len(call.texts)
        turns = [(call.prompt, text if plain else [{"role": "assistant", "content": text}]) for text in call.texts]
        return {
            "trainer_state": SimpleNamespace(**{**_AT_START, **call.trainer_state}),
            "log_extra": logged.log_extra,
            "log_metric": logged.log_metric,
            **{column: [deepcopy(call.columns.get(column)) for _ in range(count)] for column in self._columns},
            "prompts": [deepcopy(prompt) for prompt, _ in call.dialogues or turns],
            "completions": [completion for _, completion in call.dialogues or turns],
            "completion_ids": [list(tokens) for tokens in call.tokens],
        }

    def _value(self, result: Any) -> float | Failure | None:
        if result is None:
            return None
        if isinstance(result, Exception):
            return Failure.of(result)
        if not hasattr(result, "__float__"):
            raise UserError(f"env.reward={self._name} must return numbers or None, not {result!r:.80}.")
        try:
            number = float(result)
        except Exception as error:  # such as an integer of 400 digits, or an array
            return Failure(f"returned no usable number ({first_line(error)})", "unusable")
        return number if abs(number) <= MAX_REWARD else Failure(f"returned {number}", "out of range")
