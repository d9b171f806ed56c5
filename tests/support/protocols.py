"""Calling the endpoint from a test, in each of its protocols: with the official clients, and with plain HTTP."""

import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import cache, cached_property
from urllib.parse import urlsplit

import anthropic
import openai
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from openai.types import ErrorObject
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.scripted import player

CHAT, RESPONSES, MESSAGES = PATHS = ("/v1/chat/completions", "/v1/responses", "/v1/messages")
COUNT_TOKENS = "/v1/messages/count_tokens"
ASK = {"role": "user", "content": "hi"}
_RESPONSE_TYPES = {CHAT: ChatCompletion, RESPONSES: Response, MESSAGES: Message}
_EVENT_TYPES = {CHAT: ChatCompletionChunk, RESPONSES: ResponseStreamEvent, MESSAGES: RawMessageStreamEvent}
_adapter = cache(TypeAdapter)


def body_for(path, text="hi", **fields):
    """The smallest request of a protocol."""
    if path == RESPONSES:
        return {"input": text, **fields}
    return {"messages": [ASK | {"content": text}], "max_tokens": 99, **fields}


def check_type(client_type, value):
    """Validate JSON against a type of an official client, with no conversions."""
    return _adapter(client_type).validate_json(json.dumps(value), strict=True)


def check_error(path, body):
    """Validate an error against the type of the path's client, and return its message."""
    if path.startswith(MESSAGES):
        return check_type(ErrorResponse, body).error.message
    assert body.keys() == {"error"}
    return check_type(ErrorObject, body["error"]).message


def events_of(path, lines):
    """Yield the data of each event of a stream, after validating it. A comment gives None."""
    name = None
    for line in lines:
        field, _, text = line.decode().rstrip("\n").partition(": ")
        if line.startswith(b":"):
            yield None
        elif field == "event":
            name = text
        elif field == "data" and text != "[DONE]":
            data = json.loads(text)
            assert data.get("type") == name
            if "error" in data and path != RESPONSES:
                check_error(path, data)
            elif name != "ping":  # the client skips a ping, and has no type for it
                check_type(_EVENT_TYPES[path], data)
            yield data


class Caller:
    """The test's side of one episode. The agent returns `reward`, and `episode` is set once it has ended."""

    def __init__(self, url, key):
        self.url, self.key = url, key
        self.reward, self.episode = 1, None

    @cached_property
    def openai(self):
        return openai.OpenAI(base_url=self.url, api_key=self.key, http_client=_http_client(openai))

    @cached_property
    def anthropic(self):
        root = self.url.removesuffix("/v1")
        return anthropic.Anthropic(base_url=root, api_key=self.key, http_client=_http_client(anthropic))

    @contextmanager
    def open(self, path, body=None, headers=None, method="POST"):
        """Send JSON or bytes, and yield the unread response. `headers` replace the key, if they are given."""
        with closing(http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=60)) as connection:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request(method, path, data, self.bearer if headers is None else headers)
            with connection.getresponse() as response:
                yield response

    @property
    def bearer(self):
        return {"Authorization": f"Bearer {self.key}"}

    def ask(self, path, body, headers=None):
        """Return the validated response to a request that must succeed, or the list of its events."""
        with self.open(path, body, headers) as response:
            assert response.status == 200, response.read()
            if body.get("stream"):
                assert response.headers["Content-Type"] == "text/event-stream"
                return list(events_of(path, response))
            result = json.load(response)
        check_type(_RESPONSE_TYPES[path], result)
        return result

    def refusal(self, path, body=None, headers=None, method="POST"):
        """Return the status and the message of a request that must fail with its protocol's error."""
        with self.open(path, body, headers, method) as response:
            assert response.status >= 400
            return response.status, check_error(path, json.load(response))


@cache
def _http_client(library):
    """Making one takes longer than an episode, because it loads the certificates."""
    return library.DefaultHttpxClient(trust_env=False)


@contextmanager
def lender(folder, config=()):
    """Yield a function of the model's turns, which gives a context manager for the `Caller` of a new episode."""
    config = {"env.agent": "tests.support.lent_episode:agent", "grpo.max_rollout_turns": 5, **dict(config)}
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        player(folder, config, [{"port": listener.getsockname()[1]}]) as play,
        ThreadPoolExecutor(1) as thread,
    ):
        listener.settimeout(60)

        @contextmanager
        def lend(*turns):
            playing = thread.submit(play, *turns)
            with listener.accept()[0] as connection:
                caller = Caller(*json.loads(connection.makefile().readline()))
                try:
                    yield caller
                finally:
                    connection.sendall(json.dumps(caller.reward).encode() + b"\n")
                    playing.exception()  # waits for the episode's end
            caller.episode = playing.result()

        lend.player = play
        yield lend
