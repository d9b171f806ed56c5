"""Calling the users' code of an episode: its tools, environment, simulated user or agent.

This runs in the episode's own process. Each public method of `Program` is one that the driver can ask for.
"""

import asyncio
import inspect
import os
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any
from urllib.parse import urlsplit

from pydantic import ConfigDict, TypeAdapter, ValidationError

from nemo_rl.envs.generators import Generator, existing_generators, reseed
from nemo_rl.envs.rewards.loading import seed_libraries
from nemo_rl.errors import UserError, first_line
from nemo_rl.rollouts.scores import MAX_REWARD, Failure

MAX_THREADS = 32  # for the calls of one turn
_NO_TOOLS = ("reset", "get_reward")
_SCALARS = {
    own.__name__: TypeAdapter(own, config=ConfigDict(coerce_numbers_to_str=True)) for own in (int, float, bool, str)
}


@dataclass(frozen=True)
class Description:
    tools: list[dict[str, Any]]  # as JSON schemas
    has_get_reward: bool
    needed_columns: dict[str, str]  # and what needs each

    def check_columns(self, columns: Sequence[str]) -> None:
        for name, needer in self.needed_columns.items():
            if name not in columns:
                raise UserError(
                    f"{needer} takes {name}, which is no column of the data: {', '.join(columns)}. Give it a default, "
                    f"or write **{name} to get all columns."
                )


@dataclass(frozen=True)
class ToolResult:
    text: str  # what the model is shown
    failure: Failure | None = None


@dataclass
class Program:
    tools: Sequence[Callable[..., Any]] = ()
    environment: Callable[[], Any] | None = None
    user: Callable[..., Any] | None = None
    agent: Callable[..., Any] | None = None
    _generators: list[Generator] = field(default_factory=existing_generators)
    _state: Any = None  # the environment's object
    _loop: asyncio.Runner = field(default_factory=asyncio.Runner)

    def describe(self) -> Description:
        """Raises unless all of it can be called."""
        for key, function, count in ("user", self.user, 1), ("agent", self.agent, 3):
            try:
                if function:
                    signature = inspect.signature(function)
                    (signature.bind_partial if key == "user" else signature.bind)(*[None] * count)
            except TypeError as error:
                wanted = "messages, **columns" if key == "user" else "base_url, api_key, row"
                raise UserError(f"env.{key} must be a function of ({wanted}): {error}.") from None
        self._state = self.environment and self.environment()
        names = [getattr(tool, "__name__", "") for tool in self.tools] + list(self._methods())
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise UserError(f"Two tools are called {twice[0]}. Rename one.")
        schemas = [_schema(tool, "tools") for tool in self.tools]
        schemas += [_schema(method, "environment") for method in self._methods().values()]
        if (get_reward := getattr(self._state, "get_reward", None)) and (names := _required(get_reward)):
            raise UserError(f"env.environment's get_reward takes {names[0]}, and is given nothing. Keep that in reset.")
        needed = dict.fromkeys(_required(getattr(self._state, "reset", lambda: None)), "env.environment's reset")
        needed |= dict.fromkeys(_required(self.user)[1:] if self.user else [], "env.user")
        self._state = None  # which was not entered
        return Description(schemas, bool(get_reward), needed)

    def begin(self, group_seed: int, seed: int, row: Mapping[str, Any], limit: int) -> str | None:
        """Returns what the environment adds to the prompt. Here and below, text is cut at `limit` characters."""
        text = None
        if self.environment:
            self._seed(group_seed)  # so that the episodes whose rewards are compared draw the same task
            self._state = self.environment()
            self._call_first(("__enter__", "__aenter__"))
            reset = getattr(self._state, "reset", lambda: None)
            text = _text(self._result(reset(**_taken_by(reset, row))), limit, " from reset")
        self._seed(seed)
        return text

    def call_tools(self, calls: Sequence[Mapping[str, Any]], limit: int) -> list[ToolResult]:
        """Functions run together. An environment's plain methods share its state, so they run in order."""
        functions, methods = {tool.__name__: tool for tool in self.tools}, self._methods()

        def start(call: Mapping[str, Any]) -> Any:
            if (tool := (functions | methods).get(call["name"])) is None:
                known = ", ".join([*functions, *methods])
                return _error(Failure(f"There is no tool {call['name']!r:.80}. The tools are: {known}.", "unknown"))
            try:
                arguments = _typed(tool, call["arguments"])
            except TypeError as error:
                return _error(Failure(f"Wrong arguments for {call['name']}: {error}.", "arguments"))
            return _caught(partial(tool, **arguments))

        async def finish(call: Mapping[str, Any], threads: ThreadPoolExecutor, started: Any) -> ToolResult:
            result = await self._loop.get_loop().run_in_executor(threads, start, call) if started is start else started
            try:
                result = await result if inspect.isawaitable(result) else result
            except BaseException as error:
                return _raised(error)
            return result if isinstance(result, ToolResult) else _caught(lambda: ToolResult(str(result)))

        async def finish_all(started: list[Any]) -> list[ToolResult]:
            with ThreadPoolExecutor(MAX_THREADS) as threads:
                return await asyncio.gather(
                    *(finish(call, threads, own) for call, own in zip(calls, started, strict=True))
                )

        # A lone call stays on the main thread, where it may use signals.
        started = [start if len(calls) > 1 and call["name"] in functions else start(call) for call in calls]
        return [ToolResult(_cut(own.text, limit), own.failure) for own in self._loop.run(finish_all(started))]

    def ask_user(self, messages: list[dict[str, Any]], row: Mapping[str, Any], limit: int) -> str | None:
        assert self.user is not None
        first = next(iter(inspect.signature(self.user).parameters))
        columns = {name: value for name, value in _taken_by(self.user, row).items() if name != first}
        return _text(self._result(self.user(messages, **columns)), limit)

    def run_agent(self, base_url: str, api_key: str, row: dict[str, Any]) -> float | None:
        assert self.agent is not None
        exempt = [os.environ.get("no_proxy") or os.environ.get("NO_PROXY"), urlsplit(base_url).hostname]
        if exempt[0] != "*":  # a proxy cannot reach the endpoint, and must not see the key
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(filter(None, exempt))
        reward = self._result(self.agent(base_url, api_key, row))
        return None if reward is None else _reward(reward)

    def get_reward(self) -> float:
        return _reward(self._result(self._state.get_reward()), " from get_reward")

    def end(self) -> None:
        """Let the environment clean up, before the process is killed."""
        self._call_first(("__exit__", "__aexit__"), None, None, None)
        self._state = None

    def _seed(self, seed: int) -> None:
        reseed(self._generators, seed)
        seed_libraries(seed)

    def _call_first(self, names: Sequence[str], *arguments: None) -> None:
        if method := next((getattr(self._state, name) for name in names if hasattr(self._state, name)), None):
            self._result(method(*arguments))

    def _methods(self) -> dict[str, Callable[..., Any]]:
        names = [name for name in dir(type(self._state)) if not name.startswith("_") and name not in _NO_TOOLS]
        members = {name: getattr(type(self._state), name) for name in names}
        return {
            name: getattr(self._state, name)
            for name, own in members.items()
            if inspect.isroutine(own) and not isinstance(own, cached_property)
        }

    def _result(self, result: Any) -> Any:
        async def awaited(own: Awaitable[Any]) -> Any:
            return await own

        return self._loop.run(awaited(result)) if inspect.isawaitable(result) else result


class WrongResult(Exception):
    """The users' code has returned something of the wrong kind."""


def _schema(tool: Callable[..., Any], key: str) -> dict[str, Any]:
    from transformers.utils import get_json_schema  # which imports torch, so not in the process that episodes copy

    # Hints that are postponed name globals, of which a pickled function brings only those that its body uses.
    for name in typing.__all__:
        getattr(tool, "__globals__", {}).setdefault(name, getattr(typing, name))
    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise UserError(
            f"The tool {getattr(tool, '__name__', tool)!s:.80} of env.{key} cannot be described ({first_line(error)}). "
            "A tool is a function with type hints, and a docstring whose Args: section has each argument."
            + " Begin the name of a method that is no tool with an underscore."
            * (key == "environment")
        ) from error


def _required(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    return [own.name for own in parameters if own.default is own.empty and own.kind not in starred]


def _typed(tool: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Numbers, text and truth values as their hints say, since some formats of a call have only text."""
    (signature := inspect.signature(tool)).bind(**arguments)
    typed = dict(arguments)
    for name, parameter in signature.parameters.items():
        kind = str(getattr(parameter.annotation, "__name__", parameter.annotation))
        if kind in _SCALARS and typed.get(name, parameter.default) is not parameter.default:
            try:
                typed[name] = _SCALARS[kind].validate_python(typed[name])
            except ValidationError:
                raise TypeError(f"{name} must be of type {kind}") from None
    return typed


def _taken_by(function: Callable[..., Any], row: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}


def _caught(function: Callable[[], Any]) -> Any:
    try:
        return function()
    except BaseException as error:  # a tool that runs the model's code may well exit
        return _raised(error)


def _raised(error: BaseException) -> ToolResult:
    return ToolResult(f"Error: {type(error).__name__}: {error}", Failure.of(error))


def _error(failure: Failure) -> ToolResult:
    return ToolResult(f"Error: {failure.cause}", Failure(f"was called wrongly ({failure.cause:.300})", failure.kind))


def _cut(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[:limit]}\n[{len(text) - limit:,} more characters were cut off]"


def _text(result: Any, limit: int, source: str = "") -> str | None:
    if not isinstance(result, str | None):
        raise WrongResult(f"returned {result!r:.80}{source}, and not text or None")
    return None if result is None else str(result[:limit])


def _reward(result: Any, source: str = "") -> float:
    if not hasattr(result, "__float__") or not abs(reward := float(result)) <= MAX_REWARD:
        raise WrongResult(f"returned {result!r:.80}{source}, and not a finite number")
    return reward
