"""The OpenAI-compatible HTTP server through which users' agents call the model.

All episodes share one server. Each gets a separate API key, which routes its requests to its state in `agent.py`.
The server runs on the episodes' event loop, so it needs no lock.
"""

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
from nemo_rl.envs.image_intake import ImageIntake
from nemo_rl.envs.transcript import Reply
from nemo_rl.errors import UserError, first_line

MAX_BODY_BYTES = 8 * 2**20  # not counting images
MAX_BODY_BYTES_WITH_IMAGES = 128 * 2**20  # each request of an agent repeats all images so far, in base64
RETRY_COUNT_HEADER = "X-Stainless-Retry-Count"  # in which OpenAI's clients number their attempts


def invalid_key_error() -> ApiError:
    """Return the error for a request whose API key belongs to no running episode."""
    return ApiError(401, "Incorrect API key. A key is valid only until its episode ends.", "invalid_api_key")


class ServedEpisode(Protocol):
    """An episode, as the server sees it."""

    @property
    def images(self) -> ImageIntake:
        """What reads the images of the episode's requests."""

    async def answer(self, request: ChatRequest, digest: bytes, is_retry: bool) -> Sequence[Reply]:
        """Return a reply for each requested choice. The call is cancelled if the client hangs up.

        Args:
            request: What the agent asks.
            digest: A hash of the request's body, by which a repeated request is recognised.
            is_retry: Whether the client says that it has sent the request before, and got no reply.

        Raises:
            ApiError: The request is refused.
        """

    def on_refusal(self, error: ApiError) -> None:
        """Called for each chat request of the episode that gets an error."""


class Endpoint:
    """The server, which agents reach at `url`. `model` is the model name that its responses report.

    It opens its port at once, so that a wrong address raises UserError before any model loads.
    """

    def __init__(self, host: str, port: int, model: str) -> None:
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._listener = socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN)
        except (OSError, ValueError, TypeError) as error:
            raise UserError(
                f"Cannot listen on env.endpoint_host={host} and env.endpoint_port={port} ({first_line(error)})."
            ) from error
        self.url = f"http://{_url_host(host)}:{self._listener.getsockname()[1]}/v1"
        self._model = model
        self._episodes: dict[str, ServedEpisode] = {}  # by API key
        self._server: asyncio.Task[None] | None = None

    def close(self) -> None:
        self._listener.close()

    @contextmanager
    def serving(self, episode: ServedEpisode) -> Iterator[str]:
        """Serve an episode within the block. Yields its API key."""
        if self._server is None or self._server.done():  # the task ends with its event loop, as at a restart
            self._server = asyncio.create_task(self._serve())
        key = f"sk-{secrets.token_hex(24)}"
        self._episodes[key] = episode
        try:
            yield key
        finally:
            del self._episodes[key]

    async def _serve(self) -> None:
        app = web.Application(middlewares=[_openai_errors])
        app.add_routes([web.post("/v1/chat/completions", self._chat), web.get("/v1/models", self._models)])
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1, handler_cancellation=True)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener.dup(), backlog=socket.SOMAXCONN).start()
            await asyncio.Future()  # until this task is cancelled
        finally:
            await runner.cleanup()

    def _episode_of(self, request: web.Request) -> ServedEpisode:
        """Authenticate a request. Raises `ApiError` unless its key is that of a running episode."""
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        episode = self._episodes.get(key.strip())
        if scheme.lower() != "bearer" or episode is None:
            raise invalid_key_error()
        return episode

    async def _models(self, request: web.Request) -> web.Response:
        self._episode_of(request)
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "nemo-rl"}
        return web.json_response({"object": "list", "data": [model]})

    async def _chat(self, request: web.Request) -> web.Response:
        episode = self._episode_of(request)
        try:
            chat_request, digest = await _read_request(request, episode.images)
            is_retry = request.headers.get(RETRY_COUNT_HEADER, "0") != "0"
            self._episode_of(request)  # the episode may have ended while the body was arriving
            replies = await episode.answer(chat_request, digest, is_retry)
            response = chat_api.completion_response(chat_request, replies, self._model)
        except ApiError as error:
            episode.on_refusal(error)
            raise
        if chat_request.stream:  # the whole stream is sent at once
            events = "".join(chat_api.stream_events(chat_request, response))
            return web.Response(text=events, content_type="text/event-stream")
        return web.json_response(response)


def _url_host(host: str) -> str:
    """Return the host under which a client reaches a server that listens on `host`."""
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host


async def _read_request(request: web.Request, images: ImageIntake) -> tuple[ChatRequest, bytes]:
    """Return the parsed request, and a hash of its body. Raises `ApiError`."""
    body = await _read_body(request, MAX_BODY_BYTES_WITH_IMAGES if images.takes_images else MAX_BODY_BYTES)
    chat_request = ChatRequest.read(body)
    if len(body) - await chat_request.read_images(images) > MAX_BODY_BYTES:
        raise ApiError(413, f"The body has more than {MAX_BODY_BYTES:,} bytes besides its images.", "request_too_large")
    return chat_request, hashlib.sha256(body).digest()


async def _read_body(request: web.Request, max_bytes: int) -> bytes:
    """Unlike `request.read`, this keeps no copy of the body, with all its images, while the turn is sampled."""
    body = bytearray()
    try:
        while max(request.content_length or 0, len(body)) <= max_bytes:
            chunk = await request.content.readany()
            if not chunk:
                return bytes(body)
            body += chunk
    except (ConnectionError, web.RequestPayloadError) as error:
        raise ApiError(400, f"The body did not arrive whole ({first_line(error)}).", "invalid_json") from None
    raise ApiError(413, f"The body has more than {max_bytes:,} bytes.", "request_too_large")


@web.middleware
async def _openai_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Send errors as the JSON that OpenAI's clients expect."""
    try:
        return await handler(request)
    except ApiError as error:
        return web.json_response(error.body, status=error.status)
    except web.HTTPClientError as error:
        message = f"{error.reason}. This server has POST /v1/chat/completions and GET /v1/models."
        return web.json_response(ApiError(error.status, message, "unknown_url").body, status=error.status)
