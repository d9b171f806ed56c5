"""Calling the user's episode code: tools, an environment class, a simulated user, an agent, a game or MCP servers.

This runs in the episode's process (see `fork_server.py`). The driver calls the public methods of `Program` through
`EpisodeProcess.ask`. docs/reference/episodes.md describes the conventions that the user's code follows.
"""

import asyncio
import inspect
import os
import sys
import typing
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from pydantic import ConfigDict, TypeAdapter, ValidationError

from nemo_rl.base.failure import Failure
from nemo_rl.base.seeding import existing_generators, reseed, seed_global_generators
from nemo_rl.chat.image_views import PillowView
from nemo_rl.envs.content import Content, ContentReader, ToolResult, WrongResult
from nemo_rl.envs.gym.rules import Move, Rules
from nemo_rl.envs.reward_values import MODEL_TURNS, RewardValue, read_reward
from nemo_rl.errors import UserError, first_line

if TYPE_CHECKING:  # these need optional packages
    from nemo_rl.envs.gym.game import Game
    from nemo_rl.envs.mcp.client import McpServers

MAX_THREADS = 32  # how many tool calls of one turn may run in threads at once
_NON_TOOL_METHODS = ("reset", "get_reward")
_SCALAR_CONVERTERS = {
    scalar_type.__name__: TypeAdapter(scalar_type, config=ConfigDict(coerce_numbers_to_str=True))
    for scalar_type in (int, float, bool, str)
}


@dataclass(frozen=True)
class Description:
    """What the driver needs to know about the user's code before any episode."""

    tools: list[dict[str, Any]]  # as JSON schemas
    has_get_reward: bool  # whether the environment or the game scores its episodes
    needed_columns: dict[str, str]  # each column that the code requires, and the function that requires it
    takes_model_turns: bool = False  # whether the environment's `reset` or `get_reward` asks for the model's messages
    game: Rules | None = None  # of env.gym
    server_of_tool: dict[str, int] = field(default_factory=dict)  # for each MCP tool, an index into env.mcp_servers

    def check_columns(self, columns: Sequence[str]) -> None:
        """Raise UserError if the data's `columns` lack one that the code requires."""
        for name, function in self.needed_columns.items():
            if name not in columns:
                raise UserError(
                    f"{function} takes {name}, which is no column of the data: {', '.join(columns)}. Give it a "
                    f"default, or write **{name} to get all columns."
                )


@dataclass
class Program:
    """The user's code, with the state of one episode. Its functions and methods may be `async`.

    Rows and messages arrive with encoded images, and the user's code gets Pillow images.
    """

    tools: Sequence[Callable[..., Any]] = ()
    environment: Callable[[], Any] | None = None
    user: Callable[..., Any] | None = None
    agent: Callable[..., Any] | None = None
    game: "Game | None" = None
    mcp_servers: "McpServers | None" = None
    _generators: list[Any] = field(default_factory=existing_generators)
    _instance: Any = None  # of the environment class
    _model_turns: list[dict[str, Any]] = field(default_factory=list)  # the environment may keep this very list
    _event_loop: asyncio.Runner = field(default_factory=asyncio.Runner)
    _pillow: PillowView = field(default_factory=PillowView)

    def describe(self) -> Description:
        """Check the code's signatures, and describe its tools. Raises UserError if any of it cannot be called."""
        try:
            if self.user:
                inspect.signature(self.user).bind_partial(None)
        except TypeError as error:
            raise UserError(f"env.user must be a function of (messages, **columns): {error}.") from None
        try:
            if self.agent:
                inspect.signature(self.agent).bind(None, None, None)
        except TypeError as error:
            raise UserError(f"env.agent must be a function of (base_url, api_key, row): {error}.") from None

        _refuse_a_game(self.environment)  # before it is called, as a game's class may need arguments
        self._instance = self.environment() if self.environment else None
        _refuse_a_game(type(self._instance))
        methods = self._environment_tools()
        names = [getattr(tool, "__name__", "") for tool in self.tools] + list(methods)
        for name in names:
            if name and names.count(name) > 1:
                raise UserError(f"Two tools are called {name}. Rename one.")
        schemas = [_tool_schema(tool, "tools") for tool in self.tools]
        schemas += [_tool_schema(method, "environment") for method in methods.values()]
        server_of_tool: dict[str, int] = {}
        for index, server_schemas in enumerate(self.mcp_servers.describe() if self.mcp_servers else []):
            for schema in server_schemas:
                name = schema["function"]["name"]
                if name in names or name in server_of_tool:
                    other = f"entry {server_of_tool[name] + 1}" if name in server_of_tool else "your code"
                    raise UserError(
                        f"Two tools are called {name}: one of entry {index + 1} of env.mcp_servers, and one of "
                        f"{other}. Rename or remove one."
                    )
                server_of_tool[name] = index
            schemas += server_schemas

        get_reward = getattr(self._instance, "get_reward", None)
        for name in _required_parameters(get_reward) if get_reward else []:
            if name != MODEL_TURNS:
                raise UserError(
                    f"env.environment's get_reward takes {name}, and can be given only {MODEL_TURNS}. Keep that in "
                    "reset."
                )
        takes_model_turns = any(self._turns_argument(getattr(self._instance, name, None)) for name in _NON_TOOL_METHODS)
        needed_columns: dict[str, str] = {}
        if hasattr(self._instance, "reset"):
            needed_columns |= dict.fromkeys(_required_parameters(self._instance.reset), "env.environment's reset")
            needed_columns.pop(MODEL_TURNS, None)
        if self.user:
            needed_columns |= dict.fromkeys(_required_parameters(self.user)[1:], "env.user")
        self._instance = None  # it was never entered, so `end` must not exit it
        return Description(
            tools=schemas,
            has_get_reward=bool(get_reward or self.game),
            needed_columns=needed_columns,
            takes_model_turns=takes_model_turns,
            game=self.game.describe() if self.game else None,
            server_of_tool=server_of_tool,
        )

    def connect(self, server_of_tool: Mapping[str, int]) -> Failure | None:
        """Open the episode's sessions with the MCP servers."""
        assert self.mcp_servers is not None
        try:
            self.mcp_servers.connect(server_of_tool)
        except UserError as error:
            summary, _, stderr = str(error).partition("\n")
            return Failure(f"failed at the start of an episode. {summary}", "start", stderr)
        return None

    def start_game(
        self, rules: Rules, game_seed: int, options: dict[str, Any] | None, seed: int, reader: ContentReader
    ) -> Content:
        """Make and reset the game, in place of `begin`. Return its first observation."""
        assert self.game is not None
        self._seed(game_seed)
        observation = self.game.start(rules, game_seed, self._pillow.of(options), reader)
        self._seed(seed)
        return observation

    def act(self, text: str, reader: ContentReader) -> Move:
        """Take a turn of the model as an action in the game."""
        assert self.game is not None
        return self.game.act(text, reader)

    def begin(self, group_seed: int, seed: int, row: Mapping[str, Any], reader: ContentReader) -> Content | None:
        """Seed the episode, and create and reset its environment. Return what `reset` adds to the prompt."""
        observation = None
        if self.environment:
            self._seed(group_seed)  # so that the episodes whose rewards are compared draw the same task
            self._instance = self.environment()
            self._call_if_defined(("__enter__", "__aenter__"))
            if hasattr(self._instance, "reset"):
                reset = self._instance.reset
                result = self._awaited(
                    reset(**self._turns_argument(reset) | self._pillow.of(_accepted_columns(reset, row)))
                )
                observation = reader.of_message(result, " from reset")
        self._seed(seed)
        return observation

    def add_turn(self, message: dict[str, Any]) -> None:
        """Take note of a turn of the model, for an environment that takes `model_turns`."""
        self._model_turns.append(message)

    def call_tools(self, calls: Sequence[Mapping[str, Any]], reader: ContentReader) -> list[ToolResult]:
        """Run the tool calls of one turn, each with a `name` and `arguments`. An error becomes that call's result.

        Functions run concurrently. The environment's methods share its state, so the methods that are not `async` run
        first, in order. The calls to each MCP server run in order too.
        """
        functions = {tool.__name__: tool for tool in self.tools}
        tools = functions | self._environment_tools()
        if self.mcp_servers:
            tools |= self.mcp_servers.tools(reader.takes_images)
        # Calls of the environment's methods start here, on the main thread. So does a lone call, which may use signals.
        started = {
            index: _start_tool_call(tools, call)
            for index, call in enumerate(calls)
            if len(calls) == 1 or call["name"] not in functions
        }

        async def finish(index: int, threads: ThreadPoolExecutor) -> ToolResult:
            if index in started:
                result = started[index]
            else:
                result = await asyncio.wrap_future(threads.submit(_start_tool_call, tools, calls[index]))
            try:
                if inspect.isawaitable(result):
                    result = await result
                if not isinstance(result, ToolResult):
                    return ToolResult(reader.of_tool(result))
            except WrongResult as error:
                return ToolResult.of_unusable_image(error)
            except BaseException as error:
                result = _result_of_exception(error)
            return ToolResult(reader.of_tool(result.content.text), result.failure)  # an error may be long too

        async def finish_all() -> list[ToolResult]:
            with ThreadPoolExecutor(MAX_THREADS) as threads:
                return await asyncio.gather(*(finish(index, threads) for index in range(len(calls))))

        return self._event_loop.run(finish_all())

    def ask_user(self, messages: list[dict[str, Any]], row: Mapping[str, Any], reader: ContentReader) -> Content | None:
        """Return the simulated user's next message, or None if the user ends the conversation."""
        assert self.user is not None
        columns = _accepted_columns(self.user, row)
        messages_parameter = next(iter(inspect.signature(self.user).parameters))
        columns.pop(messages_parameter, None)
        return reader.of_message(self._awaited(self.user(self._pillow.of(messages), **self._pillow.of(columns))))

    def run_agent(self, base_url: str, api_key: str, row: dict[str, Any]) -> RewardValue | None:
        """Run the agent against the endpoint at `base_url`. Return its reward, if it gives one."""
        assert self.agent is not None
        no_proxy = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
        if no_proxy != "*":  # a proxy cannot reach the endpoint, and must not see the key
            hosts = ",".join(filter(None, [no_proxy, urlsplit(base_url).hostname]))
            os.environ.update(no_proxy=hosts, NO_PROXY=hosts)
        reward = self._awaited(self.agent(base_url, api_key, self._pillow.of(row)))
        return None if reward is None else read_reward(reward)

    def get_reward(self) -> RewardValue:
        """Return the environment's reward for the episode."""
        get_reward = self._instance.get_reward
        return read_reward(self._awaited(get_reward(**self._turns_argument(get_reward))), " from get_reward")

    def end(self) -> None:
        """Let the environment, the game and the MCP servers clean up, before the process is killed."""
        try:
            self._call_if_defined(("__exit__", "__aexit__"), None, None, None)
            self._instance = None
            if self.game:
                self.game.close()
        finally:
            if self.mcp_servers:
                self.mcp_servers.close()

    def _turns_argument(self, method: Callable[..., Any] | None) -> dict[str, Any]:
        """The keyword argument `model_turns`, if the method names it."""
        return (
            {MODEL_TURNS: self._model_turns} if method and MODEL_TURNS in inspect.signature(method).parameters else {}
        )

    def _seed(self, seed: int) -> None:
        reseed(self._generators, seed)
        seed_global_generators(seed)

    def _call_if_defined(self, names: Sequence[str], *arguments: None) -> None:
        """Call the first of these methods that the environment has."""
        for name in names:
            if hasattr(self._instance, name):
                self._awaited(getattr(self._instance, name)(*arguments))
                return

    def _environment_tools(self) -> dict[str, Callable[..., Any]]:
        """Return the environment's public methods, except `reset` and `get_reward`."""
        methods = {}
        for name in dir(type(self._instance)):
            if name.startswith("_") or name in _NON_TOOL_METHODS:
                continue
            member = getattr(type(self._instance), name)
            if inspect.isroutine(member) and not isinstance(member, cached_property):
                methods[name] = getattr(self._instance, name)
        return methods

    def _awaited(self, result: Any) -> Any:
        """Return the result of a call of the user's code, after waiting for it if the code is `async`."""

        async def wait(awaitable: Awaitable[Any]) -> Any:
            return await awaitable

        return self._event_loop.run(wait(result)) if inspect.isawaitable(result) else result


def _refuse_a_game(environment_class: Any) -> None:
    gymnasium = sys.modules.get("gymnasium")  # a game's module has imported it
    if gymnasium and isinstance(environment_class, type) and issubclass(environment_class, gymnasium.Env):
        raise UserError("env.environment is a gymnasium.Env. Name it in env.gym instead.")


def _tool_schema(tool: Callable[..., Any], key: str) -> dict[str, Any]:
    """Return the JSON schema of a tool that `env.{key}` provides, from its type hints and docstring."""
    from nemo_rl.compat.transformers_tools import tool_schema  # keeps transformers out of the fork server

    # Type hints that are stored as strings are looked up in the tool's globals. A pickled function brings only the
    # globals that its body uses, so supply the names of `typing`.
    for name in typing.__all__:
        getattr(tool, "__globals__", {}).setdefault(name, getattr(typing, name))
    try:
        return tool_schema(tool)
    except Exception as error:
        message = (
            f"The tool {getattr(tool, '__name__', tool)!s:.80} of env.{key} cannot be described ({first_line(error)}). "
            "A tool is a function with type hints, and a docstring whose Args: section has each argument."
        )
        if key == "environment":
            message += " Begin the name of a method that is no tool with an underscore."
        raise UserError(message) from error


def _required_parameters(function: Callable[..., Any]) -> list[str]:
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    return [
        parameter.name
        for parameter in inspect.signature(function).parameters.values()
        if parameter.default is parameter.empty and parameter.kind not in variadic
    ]


def _accepted_columns(function: Callable[..., Any], row: Mapping[str, Any]) -> dict[str, Any]:
    """Return the row's columns that `function` has parameters for: all of them, if it takes `**kwargs`."""
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return {name: value for name, value in row.items() if takes_all or name in parameters}


def _start_tool_call(tools: Mapping[str, Callable[..., Any]], call: Mapping[str, Any]) -> Any:
    """Call a tool. Return what it returns, which may be an awaitable, or else a `ToolResult` with the error."""
    name = call["name"]
    if name not in tools:
        return _result_of_wrong_call(f"There is no tool {name!r:.80}. The tools are: {', '.join(tools)}.", "unknown")
    try:
        arguments = _converted_arguments(tools[name], call["arguments"])
    except TypeError as error:
        return _result_of_wrong_call(f"Wrong arguments for {name}: {error}.", "arguments")
    try:
        return tools[name](**arguments)
    except BaseException as error:  # a tool that runs the model's code may well raise SystemExit
        return _result_of_exception(error)


def _converted_arguments(tool: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Convert scalar arguments to the types in the tool's hints, since some tool-call formats have only text.

    Raises TypeError if the arguments do not fit the tool.
    """
    signature = inspect.signature(tool)
    signature.bind(**arguments)
    converted = dict(arguments)
    for name, parameter in signature.parameters.items():
        type_name = str(getattr(parameter.annotation, "__name__", parameter.annotation))
        if type_name in _SCALAR_CONVERTERS and converted.get(name, parameter.default) is not parameter.default:
            try:
                converted[name] = _SCALAR_CONVERTERS[type_name].validate_python(converted[name])
            except ValidationError:
                raise TypeError(f"{name} must be of type {type_name}") from None
    return converted


def _result_of_exception(error: BaseException) -> ToolResult:
    return ToolResult(Content(f"Error: {type(error).__name__}: {error}"), Failure.of(error))


def _result_of_wrong_call(message: str, kind: str) -> ToolResult:
    return ToolResult(Content(f"Error: {message}"), Failure(f"was called wrongly ({message:.300})", kind))
