"""Loading and calling the functions of `env.reward`: the math grader, a reward model, or a user's function.

A user's function follows TRL's convention, which docs/reference/rewards.md describes. This code runs in a reward
process (`process.py`) or, with the local runtime, in the caller's process (`in_process.py`).
"""

import asyncio
import inspect
from bdb import BdbQuit
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

from nemo_rl.base.failure import Failure
from nemo_rl.chat.image_views import PillowView
from nemo_rl.chat.images import images_of
from nemo_rl.envs.names import MATH, is_model
from nemo_rl.envs.reward_values import MODEL_TURNS, UnusableReward, is_reward_form, read_reward
from nemo_rl.errors import UserError
from nemo_rl.rollouts.scores import Call, Prompt, storable
from nemo_rl.runtime.user_code import UserImporter

# TRL's arguments that are not lists with an entry per completion.
_NON_LIST_ARGUMENTS = ("trainer_state", "log_extra", "log_metric")
_INITIAL_TRAINER_STATE = {
    "global_step": 0,
    "max_steps": 1,
    "epoch": 0.0,
    "num_train_epochs": 1,
    "is_world_process_zero": True,
}


@dataclass(frozen=True)
class Outcome:
    """One reward function's result for one completion."""

    value: float | Failure | None  # None if the function gave the completion no reward
    details: Mapping[str, Any] = field(default_factory=dict)  # from `log_extra`
    metrics: Mapping[str, float] = field(default_factory=dict)  # from `log_metric`, and from dicts with a reward
    turns: tuple[float, ...] = ()  # if the function gave a list, the value of each turn. They add up to `value`


@dataclass
class _CallLog:
    """Collects what one call of a reward function passes to TRL's two logging callbacks."""

    extra: dict[str, list[Any]] = field(default_factory=lambda: defaultdict(list))
    metrics: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if isinstance(values, str):
            values = [values]
        self.extra[str(column)] += map(storable, values)

    def log_metric(self, name: str, value: float) -> None:
        if not hasattr(value, "__float__"):
            raise TypeError(f"log_metric takes one number, not {value!r:.80}")
        self.metrics[str(name)].append(float(value))


def load_reward(name: str, importer: UserImporter) -> Callable[..., Any]:
    """Return the callable for an entry of `env.reward`. SymPy and torch load slowly, so they are imported on demand."""
    if name == MATH:
        from nemo_rl.envs.math.grader import math_reward

        return math_reward
    if is_model(name):
        from nemo_rl.envs.rewards.model import RewardModel

        return RewardModel(name)
    return importer.load("env.reward", name)


class RewardFunction:
    """Passes a callable the arguments that it accepts, and checks its results.

    Args:
        name: The entry of `env.reward`.
        function: The callable that the entry stands for.
        columns: The names of the data's columns.
        event_loop: Runs the function if it is `async`.

    Raises:
        UserError: The function needs an argument that neither TRL's convention nor the data has.
    """

    def __init__(
        self, name: str, function: Callable[..., Any], columns: Sequence[str], event_loop: asyncio.Runner
    ) -> None:
        self._name = name
        self._function = function
        self._columns = columns
        self._event_loop = event_loop
        self._argument_names = [] if name == MATH else self._accepted_arguments()

    def __call__(self, call: Call) -> list[Outcome] | Failure:
        """Return an outcome for each completion, or a `Failure` if the function raised.

        Raises UserError if the function returned something that breaks the convention.
        """
        log = _CallLog()
        try:
            results = self._run(call, log)
        except BdbQuit:  # the user has quit the debugger, which ends the run
            raise
        except Exception as error:
            return Failure.of(error)

        count = len(call.texts)
        if results is None:  # the function does not apply to this prompt
            results = [None] * count
        if hasattr(results, "tolist"):
            results = results.tolist()
        if not isinstance(results, list | tuple) or len(results) != count:
            raise UserError(
                f"env.reward={self._name} must return a list with one number per completion, but for "
                f"{count} it returned {results!r:.80}."
            )
        for column, values in log.extra.items():
            if len(values) != count:
                raise UserError(
                    f"env.reward={self._name} must give log_extra one value per completion, for {column!r}."
                )

        metrics = {name: sum(values) / len(values) for name, values in log.metrics.items()}
        outcomes = []
        for index, result in enumerate(results):
            details = {column: values[index] for column, values in log.extra.items()}
            outcome = self._to_outcome(result, call, index)
            outcomes.append(replace(outcome, details=details, metrics={**metrics, **outcome.metrics}))
        return outcomes

    def _accepted_arguments(self) -> list[str]:
        """Return the names of the arguments to pass, chosen by the function's signature.

        A function gets the arguments that it names. `**kwargs` takes all others, as in TRL. If it is spelled
        `**columns`, it takes only the arguments that are lists, so that the function can loop over them.
        `model_turns` is not one of TRL's arguments, so no catch-all takes it.
        """
        signature = inspect.signature(self._function)
        available = list(self._all_arguments(Call("", None, {}, [], []), _CallLog()))
        catch_all = None
        for parameter in signature.parameters.values():
            if parameter.kind is parameter.VAR_KEYWORD:
                catch_all = parameter.name

        accepted = []
        for name in available:
            is_list = name in self._columns or name not in _NON_LIST_ARGUMENTS
            if name in signature.parameters or (catch_all and (is_list or catch_all != "columns")):
                accepted.append(name)
        if MODEL_TURNS not in available:  # a column of that name comes first
            available.append(MODEL_TURNS)
            if MODEL_TURNS in signature.parameters:
                accepted.append(MODEL_TURNS)
        try:
            signature.bind(**dict.fromkeys(accepted))
        except TypeError as error:
            raise UserError(
                f"env.reward={self._name} cannot be called: {error}. It is given, by keyword: {', '.join(available)}."
            ) from None
        return accepted

    def _run(self, call: Call, log: _CallLog) -> Any:
        if self._name == MATH:
            responses = [call.opened + text for text in call.texts]
            return self._function(responses, str(call.answer), log.log_extra, call.cut_off)
        arguments = self._all_arguments(call, log)
        if MODEL_TURNS in self._argument_names:
            arguments.setdefault(MODEL_TURNS, [deepcopy(call.model_turns(index)) for index in range(len(call.texts))])
        accepted = {name: arguments[name] for name in self._argument_names}
        if call.images:
            accepted = PillowView().of(accepted)  # so an image is decoded only for a function that takes it
        results = self._function(**accepted)
        return self._event_loop.run(results) if inspect.iscoroutine(results) else results

    def _all_arguments(self, call: Call, log: _CallLog) -> dict[str, Any]:
        """Build every keyword argument that a function may take. They are copies, which the function may change."""
        pairs: Sequence[tuple[Any, Any]]
        if call.dialogues:
            pairs = call.dialogues
        elif isinstance(call.prompt, str):
            pairs = [(call.prompt, text) for text in call.texts]
        else:
            pairs = [(call.prompt, [{"role": "assistant", "content": text}]) for text in call.texts]

        arguments: dict[str, Any] = {
            "trainer_state": SimpleNamespace(**{**_INITIAL_TRAINER_STATE, **call.trainer_state}),
            "log_extra": log.log_extra,
            "log_metric": log.log_metric,
        }
        for column in self._columns:
            arguments[column] = [deepcopy(call.columns.get(column)) for _ in call.texts]
        arguments["prompts"] = [deepcopy(_as_in_trl(prompt)) for prompt, _ in pairs]
        arguments["completions"] = [deepcopy(completion) for _, completion in pairs]
        arguments["completion_ids"] = [list(tokens) for tokens in call.tokens]
        return arguments

    def _to_outcome(self, result: Any, call: Call, index: int) -> Outcome:
        """Convert the result for the completion at `index`. Raises UserError if it is of the wrong type."""
        if result is None:
            return Outcome(None)
        if isinstance(result, Exception):
            return Outcome(Failure.of(result))
        if not is_reward_form(result):
            raise UserError(
                f"env.reward={self._name} must return numbers or None, not {result!r:.80}. In place of a number, it "
                "may give a list with one for each turn, or a dict with the key 'reward'."
            )
        turn_count = len(call.model_turns(index))
        try:
            value = read_reward(result)
            if call.is_made_up and call.dialogues:  # real episodes may have just the turns that the function expects
                value = value.with_length(turn_count)
            value.check_length(turn_count, f"Give a number for each message in the argument {MODEL_TURNS}")
        except UnusableReward as error:
            return Outcome(error.failure)
        return Outcome(value.total, metrics=value.metrics, turns=value.turns or ())


def _as_in_trl(prompt: Prompt) -> Prompt:
    """In a prompt with images, TRL gives every message a list of parts, even one that has only text."""
    if isinstance(prompt, str) or not images_of(prompt):
        return prompt
    return [
        message if images_of([message]) else message | {"content": [{"type": "text", "text": message["content"]}]}
        for message in prompt
    ]
