"""Loading and calling one reward function: the math grader, or a user's. This runs in a reward process."""

import asyncio
import importlib
import importlib.util
import inspect
import random
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_rl.errors import UserError, first_line, nearest
from nemo_rl.rewards.config import MATH
from nemo_rl.rewards.sources import KeptSources

MAX_REWARD = 1e30  # so that weighted sums of them fit float32


@dataclass(frozen=True)
class Call:
    """Some completions of one prompt."""

    prompt: str | list[dict[str, Any]]
    answer: str | None
    columns: Mapping[str, Any]
    texts: Sequence[str]
    tokens: Sequence[Sequence[int]]
    seed: int
    opened: str = ""  # the tag with which the prompt has opened the reasoning


@dataclass(frozen=True)
class Failure:
    cause: str
    timed_out: bool = False


type Outcome = float | Failure | None


class Function:
    def __init__(self, name: str, columns: Sequence[str], loop: asyncio.Runner, sources: KeptSources) -> None:
        """Raises unless it can be called with the data's `columns`."""
        self._name, self._columns, self._loop = name, columns, loop
        if name == MATH:
            self._function = importlib.import_module("nemo_rl.rewards.math").is_correct
            return
        self._function = _find(name, sources)
        signature, given = inspect.signature(self._function), list(self._arguments(Call("", None, {}, [], [], 0)))
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._wanted = [key for key in given if takes_all or key in signature.parameters]
        try:
            signature.bind(**dict.fromkeys(self._wanted))
        except TypeError as error:
            raise UserError(
                f"env.reward={name} cannot be called: {error}. It is given, by keyword: {', '.join(given)}."
            ) from None

    def __call__(self, call: Call) -> list[Outcome] | Failure:
        _seed(call.seed)
        try:
            results = self._results(call)
        except Exception as error:
            return Failure(f"raised {first_line(error)}")
        results = results.tolist() if hasattr(results, "tolist") else results
        if not isinstance(results, list | tuple) or len(results) != len(call.texts):
            raise UserError(
                f"env.reward={self._name} must return a list with one number per completion, but for "
                f"{len(call.texts)} it returned {results!r:.80}."
            )
        return list(map(self._outcome, results))

    def _results(self, call: Call) -> Any:
        if self._name == MATH:
            return [self._function(call.opened + text, str(call.answer)) for text in call.texts]
        result = self._function(**{key: value for key, value in self._arguments(call).items() if key in self._wanted})
        return self._loop.run(result) if inspect.iscoroutine(result) else result

    def _arguments(self, call: Call) -> dict[str, list[Any]]:
        plain, count = isinstance(call.prompt, str), len(call.texts)
        return {
            **{column: [deepcopy(call.columns.get(column)) for _ in range(count)] for column in self._columns},
            "prompts": [deepcopy(call.prompt) for _ in range(count)],
            "completions": [text if plain else [{"role": "assistant", "content": text}] for text in call.texts],
            "completion_ids": [list(tokens) for tokens in call.tokens],
        }

    def _outcome(self, result: Any) -> Outcome:
        if result is None:
            return None
        if isinstance(result, Exception):
            return Failure(f"raised {first_line(result)}")
        if not hasattr(result, "__float__"):
            raise UserError(f"env.reward={self._name} must return numbers or None, not {result!r:.80}.")
        try:
            number = float(result)
        except Exception as error:  # such as an integer of 400 digits, or an array
            return Failure(f"returned no usable number ({first_line(error)})")
        return number if abs(number) <= MAX_REWARD else Failure(f"returned {number}")


def _seed(seed: int) -> None:
    """So that what a function draws depends neither on the process that it runs in, nor on a resume."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)


def _find(name: str, sources: KeptSources) -> Callable[..., Any]:
    where, _, attribute = name.rpartition(":")
    try:
        module = _import(where, sources)
    except Exception as error:
        raise UserError(f"Cannot import {where} for env.reward ({first_line(error)}).") from error
    if not callable(function := getattr(module, attribute, None)):
        functions = [key for key, value in vars(module).items() if callable(value)]
        hint = f" Did you mean {nearest(attribute, functions)}?" if functions else ""
        raise UserError(f"{where} has no function {attribute}, which env.reward names.{hint}")
    return function


def _import(where: str, sources: KeptSources) -> ModuleType:
    """A module from the working folder or the environment, or a file that may import its neighbours."""
    if not where.endswith(".py"):
        sys.path.append(str(Path.cwd()))
        return importlib.import_module(where)
    path = Path(where).expanduser().resolve()
    sys.path.append(str(path.parent))
    spec = sources.spec(where, f"nemo_rl_reward_{path.stem}", str(path))
    assert spec is not None and spec.loader is not None
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
