"""Scoring completions, with the math grader or a user's function."""

import asyncio
import importlib
import importlib.util
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl.data.problems import Problem
from nemo_rl.envs.config import EnvConfig
from nemo_rl.errors import UserError, first_line, nearest


@dataclass(frozen=True)
class Attempt:
    problem: Problem
    text: str
    tokens: list[int]


@dataclass(frozen=True)
class Scores:
    rewards: list[float]  # NaN where scoring failed
    first_failure: str | None


type Scorer = Callable[[Sequence[Attempt]], Sequence[Any]]


@dataclass(frozen=True)
class Reward:
    name: str
    scorer: Scorer

    def __call__(self, attempts: Sequence[Attempt]) -> Scores:
        """An exception, None or a non-finite value is a failure of that attempt alone."""
        results = self._try(attempts)
        if len(attempts) > 1 and isinstance(results[0], Exception):
            results = [self._try([attempt])[0] for attempt in attempts]
        rewards = [self._as_number(result) for result in results]
        for attempt, result, reward in zip(attempts, results, rewards, strict=True):
            if math.isnan(reward):
                cause = f"raised {first_line(result)}" if isinstance(result, Exception) else f"returned {result}"
                return Scores(rewards, f"env.reward={self.name} {cause} for {attempt.problem.row.origin}")
        return Scores(rewards, None)

    def _try(self, attempts: Sequence[Attempt]) -> list[Any]:
        try:
            results = self.scorer(attempts)
        except Exception as error:
            return [error] * len(attempts)
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(attempts):
            raise UserError(
                f"env.reward={self.name} must return a list with one number per completion, but for "
                f"{len(attempts)} it returned {results!r:.80}."
            )
        return list(results)

    def _as_number(self, result: Any) -> float:
        if result is None or isinstance(result, Exception):
            return math.nan
        if not hasattr(result, "__float__"):
            raise UserError(f"env.reward={self.name} must return numbers or None, not {result!r:.80}.")
        return float(result) if math.isfinite(result) else math.nan


def load_reward(config: EnvConfig, columns: Sequence[str]) -> Reward:
    """The reward, once it is clear that it can be called with the data's `columns`."""
    return Reward(config.reward, _math_scorer() if config.reward == "math" else _user_scorer(config.reward, columns))


def _math_scorer() -> Scorer:
    from nemo_rl.envs.math import is_correct  # sympy is slow to import

    return lambda attempts: [is_correct(attempt.text, str(attempt.problem.answer)) for attempt in attempts]


def _user_scorer(name: str, columns: Sequence[str]) -> Scorer:
    function = _find_function(name)

    def arguments(attempts: Sequence[Attempt]) -> dict[str, list[Any]]:
        return {
            **{column: [a.problem.row.columns.get(column) for a in attempts] for column in columns},
            "prompts": [a.problem.prompt for a in attempts],
            "completions": [
                a.text if isinstance(a.problem.prompt, str) else [{"role": "assistant", "content": a.text}]
                for a in attempts
            ],
            "completion_ids": [list(a.tokens) for a in attempts],
        }

    signature = inspect.signature(function)
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    wanted = [key for key in arguments([]) if takes_all or key in signature.parameters]
    try:
        signature.bind(**dict.fromkeys(wanted))
    except TypeError as error:
        raise UserError(
            f"env.reward={name} cannot be called: {error}. It is given, by keyword: {', '.join(arguments([]))}."
        ) from None

    def score(attempts: Sequence[Attempt]) -> Sequence[Any]:
        result = function(**{key: value for key, value in arguments(attempts).items() if key in wanted})
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    return score


def _find_function(name: str) -> Callable[..., Any]:
    where, _, attribute = name.rpartition(":")
    try:
        module = _import(where)
    except Exception as error:
        raise UserError(f"Cannot import {where} for env.reward ({first_line(error)}).") from error
    if not callable(function := getattr(module, attribute, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        hint = f" Did you mean {nearest(attribute, functions)}?" if functions else ""
        raise UserError(f"{where} has no function {attribute}, which env.reward names.{hint}")
    return function


def _import(where: str) -> ModuleType:
    """A module from the working folder or the environment, or a file that may import its neighbours."""
    if not where.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(where)
    path = Path(where).expanduser().resolve()
    sys.path.append(str(path.parent))
    spec = importlib.util.spec_from_file_location(f"nemo_rl_reward_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
