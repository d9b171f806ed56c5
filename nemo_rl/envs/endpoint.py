"""The HTTP server that agents call. It runs on the episodes' event loop, and knows an episode by its key."""

import asyncio
import hashlib
import secrets
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Protocol

from aiohttp import web
from aiohttp.typedefs import Handler

from nemo_rl.envs import chat_api
from nemo_rl.envs.chat_api import ApiError, ChatRequest
from nemo_rl.envs.transcript import Reply
from nemo_rl.errors import UserError, first_line

MAX_BODY_BYTES = 8 * 2**20
RETRY_COUNT = "X-Stainless-Retry-Count"  # the header in which OpenAI's clients number their attempts
WRONG_KEY = "Incorrect API key. A key is valid only until its episode ends.", "invalid_api_key"


class Served(Protocol):
    async def answer(self, request: ChatRequest, digest: bytes, is_retry: bool) -> Sequence[Reply]:
        """One reply for each choice. It is cancelled if the client hangs up.

        Args:
            request: What the agent asks.
            digest: Of the request's body.
            is_retry: Whether the client says that it has sent the request before, and got no reply.

        Raises:
            ApiError: The request is refused.
        """

    def refused(self, error: ApiError) -> None: ...


class Endpoint:
    def __init__(self, host: str, port: int, model: str) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"Cannot listen on env.endpoint_host={host} and env.endpoint_port={port} ({first_line(error)})."
            ) from error
        name = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        self.url = f"http://{name}:{self._listener.getsockname()[1]}/v1"
        self._model, self._episodes = model, dict[str, Served]()
        self._server: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._listener.close()

    @contextmanager
    def serving(self, episode: Served) -> Iterator[str]:
        """Yields the episode's key."""
        if self._server is None or self._server.done():  # it ends with its event loop, and a restart brings another
            self._server = asyncio.create_task(self._serve())
        self._episodes[key := f"sk-{secrets.token_hex(24)}"] = episode
        try:
            yield key
        finally:
            del self._episodes[key]

    async def _serve(self) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_with_error_shapes])
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener.dup(), backlog=socket.SOMAXCONN).start()
            await asyncio.Future()
        finally:
            await runner.cleanup()

    def _episode_of(self, request: web.Request) -> Served:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        if scheme.lower() != "bearer" or (episode := self._episodes.get(key.strip())) is None:
            raise ApiError(401, *WRONG_KEY)
        return episode

    async def _models(self, request: web.Request) -> web.Response:
        self._episode_of(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "nemo-rl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.Response:
        episode = self._episode_of(request)
        try:
            asked = ChatRequest.read(body := await _body(request))
            is_retry = request.headers.get(RETRY_COUNT, "0") != "0"
            replies = await self._episode_of(request).answer(asked, hashlib.sha256(body).digest(), is_retry)
            whole = chat_api.completion(asked, replies, self._model)
        except ApiError as error:
            episode.refused(error)
            raise
        if asked.stream:
            return web.Response(text="".join(chat_api.events(asked, whole)), content_type="text/event-stream")
        return web.json_response(whole)


async def _body(request: web.Request) -> bytes:
    try:
        if (request.content_length or 0) <= MAX_BODY_BYTES:
            return await request.read()
    except web.HTTPRequestEntityTooLarge:
        pass
    except (ConnectionError, web.RequestPayloadError) as error:
        raise ApiError(400, f"The body did not arrive whole ({first_line(error)}).", "invalid_json") from None
    raise ApiError(413, f"The body has more than {MAX_BODY_BYTES:,} bytes.", "request_too_large")


@web.middleware
async def _with_error_shapes(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ApiError as error:
        return web.json_response(error.body, status=error.status)
    except web.HTTPClientError as error:
        message = f"{error.reason}. This server has POST /v1/chat/completions and GET /v1/models."
        return web.json_response(ApiError(error.status, message, "unknown_url").body, status=error.status)
