"""An episode's sessions with the servers of `env.mcp_servers`, through the official client.

The sessions have a thread of their own, so that they answer a server's pings while the model is sampling.
"""

import asyncio
import json
import logging
import math
import os
import re
import shlex
import sys
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from anyio.from_thread import BlockingPortal, start_blocking_portal
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError

from nemo_rl.base.failure import CRASHED, Failure
from nemo_rl.base.secrets import redacted
from nemo_rl.envs.content import Content, ToolResult
from nemo_rl.envs.mcp import supervisor
from nemo_rl.envs.mcp.config import McpServerConfig
from nemo_rl.errors import UserError, first_line

_STDERR_CHARACTERS = 4000  # how much of the end of a server's stderr is reported with a failure
_STDERR_BYTES = 200_000  # how much is read for that, since most of a log may be padding
# The mcp package wraps and pads its log to the terminal's width. A key that it has wrapped would not be redacted.
_WIDE_TERMINAL = {"COLUMNS": "1000"}
_PADDING = re.compile(r"(?<=\S) {40,}")
_EXIT_NOTE = re.compile(r"\[The server (?:exited|was killed) .*\]\n\Z")  # the last line that supervisor.py writes
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")

# Without a handler, the client would print a traceback in every episode for a stray line on a server's stdout.
logging.getLogger("mcp").addHandler(logging.NullHandler())


class McpServers:
    """The servers of one episode. Call `connect`, then use `tools`, and then call `close`.

    `timeout_seconds` limits a server's start. The driver limits calls.
    """

    def __init__(self, configs: Sequence[McpServerConfig], timeout_seconds: float) -> None:
        self._configs = configs
        self._timeout_seconds = timeout_seconds
        self._sessions: list[_Session] = []
        self._server_of_tool: Mapping[str, int] = {}
        self._stack = ExitStack()

    def describe(self) -> list[list[dict[str, Any]]]:
        """Start each server once, and return the JSON schemas of its tools. Raises UserError if that fails."""
        try:
            self.connect({})
            return [session.list_tools() for session in self._sessions]
        finally:
            self.close()

    def connect(self, server_of_tool: Mapping[str, int]) -> None:
        """Open a session with each server. `server_of_tool` has the index of each tool's server, by the tool's name."""
        self._server_of_tool = server_of_tool
        portal = self._stack.enter_context(start_blocking_portal())
        for config in self._configs:
            self._sessions.append(_Session(config, portal, self._timeout_seconds, self._stack))

    def tools(self, takes_images: bool) -> dict[str, Callable[..., Any]]:
        """An `async` function for each tool, by its name."""
        return {
            name: partial(self._sessions[index].call, name, takes_images)
            for name, index in self._server_of_tool.items()
        }

    def close(self) -> None:
        """End the sessions, which gives a server that was started here a moment to exit by itself."""
        with suppress(Exception):  # a lost server has been reported at the call that noticed it
            self._stack.close()
        self._sessions = []


class _Session:
    """A session with one server. `stack` closes it. Raises UserError if the server cannot be reached."""

    def __init__(
        self, config: McpServerConfig, portal: BlockingPortal, timeout_seconds: float, stack: ExitStack
    ) -> None:
        self._config = config
        self._portal = portal
        self._timeout_seconds = timeout_seconds
        self._stderr = stack.enter_context(tempfile.TemporaryFile("a+"))  # noqa: SIM115
        self._http_status: int | None = None  # of the latest response
        self._one_call_at_a_time = asyncio.Lock()  # a session may have state, so a turn's calls run in order
        try:
            self._client = stack.enter_context(portal.wrap_async_context_manager(self._connected()))
        except Exception as error:
            raise self._explained("cannot be reached" if config.url else "did not start", error) from None

    def list_tools(self) -> list[dict[str, Any]]:
        try:
            tools = self._portal.call(self._list_all_pages)
        except Exception as error:
            raise self._explained("did not list its tools", error) from None
        if not tools:
            raise UserError(f"The MCP server {self._config.label} has no tools. Remove it from env.mcp_servers.")
        return list(map(_schema_of, tools))

    async def call(self, name: str, takes_images: bool, /, **arguments: Any) -> Any:
        """Call a tool. Return text, content parts, or a `ToolResult` with a failure. It runs on the caller's loop."""
        try:
            async with self._one_call_at_a_time:
                result = await asyncio.wrap_future(
                    self._portal.start_task_soon(self._client.call_tool, name, arguments)
                )
        except (ConnectionClosedError, SessionNotFoundError) as error:
            cause = redacted(f"lost its MCP server {self._config.label} ({error})")
            return ToolResult(
                Content("Error: The tool's server is gone."), Failure(cause, CRASHED, self._last_stderr())
            )
        except MCPError as error:
            return self._failed_call(name, error.message)
        parts = _parts_of(result, takes_images and not result.is_error)
        if any(isinstance(part, dict) for part in parts):
            return parts
        return self._failed_call(name, "\n".join(parts)) if result.is_error else "\n".join(parts)

    def _failed_call(self, name: str, text: str) -> ToolResult:
        """A server may hide an exception from its client, and only log it. So the report has the server's stderr."""
        cause = f"reported an error ({' '.join(redacted(text).split()):.300})"
        stderr = self._last_stderr()
        # Only the first failure of a kind is reported, and a call with wrong arguments must not hide an exception.
        kind = f"MCP {'exception' if 'Traceback' in stderr else 'error'} of {name}"
        return ToolResult(Content(f"Error: {text}"), Failure(cause, kind, stderr))

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[Client]:
        with anyio.fail_after(self._timeout_seconds) as start:
            async with AsyncExitStack() as stack:
                # To validate a result, the client would list the tools again in each episode.
                client = Client(await self._transport(stack), validate_tool_results=False)
                await stack.enter_async_context(client)
                start.deadline = math.inf
                yield client

    async def _transport(self, stack: AsyncExitStack) -> Transport:
        config = self._config
        if config.url is None:
            server = StdioServerParameters(
                command=sys.executable,
                args=["-I", "-S", supervisor.__file__, str(os.getpid()), *shlex.split(str(config.command))],
                env=_WIDE_TERMINAL | {name: config.expanded(value) for name, value in config.env.items()},
            )
            return stdio_client(server, errlog=self._stderr)

        url = config.expanded_url()
        http_client = httpx2.AsyncClient(
            headers={name: config.expanded(value).strip() for name, value in config.headers.items()},
            timeout=None,
            trust_env=not (url.startswith("http:") and urlsplit(url).hostname in _THIS_MACHINE),  # for proxies
            event_hooks={"response": [self._note_status]},
        )
        if urlsplit(url).path.rstrip("/").endswith("/sse"):  # the transport of the protocol's first version
            return sse_client(url, httpx_client_factory=lambda *_, **__: http_client)
        await stack.enter_async_context(http_client)
        return streamable_http_client(url, http_client=http_client, keep_open_on_network_error=True)

    async def _note_status(self, response: httpx2.Response) -> None:
        self._http_status = response.status_code

    async def _list_all_pages(self) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        with anyio.fail_after(self._timeout_seconds):
            while True:
                page = await self._client.list_tools(cursor=cursor)
                tools += page.tools
                if not (cursor := page.next_cursor):
                    return tools

    def _explained(self, symptom: str, error: BaseException) -> UserError:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, UserError):
            return error
        cause = first_line(error.__cause__ or error)
        advice = f"Check its {'URL and headers' if self._config.url else 'command and env'} in env.mcp_servers."
        stderr = self._last_stderr()
        if isinstance(error, TimeoutError):
            cause = f"no answer within env.timeout_seconds={self._timeout_seconds:g}"
            stderr = _EXIT_NOTE.sub("", stderr)  # it exited only because the client gave up
            if self._config.command:
                advice += " It must serve on stdio, and print nothing else to stdout, which carries its answers."
        elif (self._http_status or 0) >= httpx2.codes.BAD_REQUEST:
            cause = f"HTTP status {self._http_status}"
        message = f"The MCP server {self._config.label} {symptom} ({cause}). {advice}"
        return UserError(redacted(f"{message} Its stderr ends with:\n{stderr}" if stderr else message).rstrip())

    def _last_stderr(self) -> str:
        """The end of a command's stderr. Like a traceback, it ends with a newline unless it is empty."""
        descriptor = self._stderr.fileno()
        start = max(0, os.fstat(descriptor).st_size - _STDERR_BYTES)
        text = os.pread(descriptor, _STDERR_BYTES, start).decode(errors="replace")
        # A line that was cut could begin with the end of a secret, which would not be recognised.
        lines = redacted(text.partition("\n")[2] if start else text).splitlines()
        text = "\n".join(_PADDING.sub(" ", line).rstrip() for line in lines)[-_STDERR_CHARACTERS:].strip()
        return f"{text}\n" if text else ""


def _schema_of(tool: types.Tool) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}} | tool.input_schema  # chat templates expect both keys
    function = {"name": tool.name, "description": tool.description or tool.title or "", "parameters": parameters}
    return {"type": "function", "function": function}


def _parts_of(result: types.CallToolResult, takes_images: bool) -> list[Any]:
    """A result as texts and image parts. What the model cannot take in is replaced by a note."""
    parts: list[Any] = []
    for block in result.content:
        item = block.resource if isinstance(block, types.EmbeddedResource) else block
        if isinstance(item, types.TextContent | types.TextResourceContents):
            parts.append(item.text)
        elif isinstance(item, types.ResourceLink):
            parts.append(f"[{item.name}: {item.uri}]")
        elif takes_images and (item.mime_type or "").startswith("image/"):
            data = item.blob if isinstance(item, types.BlobResourceContents) else item.data
            parts.append({"type": "image", "data": data, "mimeType": item.mime_type})
        else:
            parts.append(f"[{item.mime_type or 'binary'} content that cannot be shown]")
    # A server that sends text beside its structured content usually says the same in both.
    has_text = any(isinstance(block, types.TextContent) for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return parts
