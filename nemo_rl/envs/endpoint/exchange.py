"""What the server needs of a protocol, and what the protocols' responses have in common."""

import json
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from nemo_rl.envs.endpoint.errors import ApiError
from nemo_rl.envs.endpoint.response_store import ResponseStore
from nemo_rl.envs.endpoint.turn_request import TurnRequest
from nemo_rl.envs.transcript import Chat, Reply


@dataclass(frozen=True)
class EpisodeContext:
    """What a protocol knows of the episode to which a request belongs."""

    chat: Chat
    model: str  # the name that a response reports, if its request names no model
    store: ResponseStore = field(default_factory=ResponseStore)


class Exchange(Protocol):
    """One request and its response, in the formats of one protocol.

    The constructor takes the request's decoded JSON and an `EpisodeContext`, and raises `ApiError` to refuse it. It
    keeps nothing of the body but `request` and a few settings, because the body may have all the episode's images.

    A stream has the opening events, any number of keep-alives, and then the closing events or the error events.
    """

    request: TurnRequest

    def response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        """The JSON of a response that is not streamed. `replies` has one reply for each choice."""

    def opening_events(self, prompt_tokens: int) -> Iterator[str]:
        """The events that are sent as soon as the request is accepted."""

    def keep_alive_events(self) -> Iterator[str]:
        """The events that are sent at intervals while the turn is sampled."""

    def closing_events(self, replies: Sequence[Reply]) -> Iterator[str]:
        """The events that have the replies, and end the stream."""

    def error_events(self, error: ApiError) -> Iterator[str]:
        """The events that end a stream that gets no reply."""


def server_sent_event(data: dict[str, Any]) -> str:
    """Format an event of a stream. If the data has a `type`, that is also the event's name."""
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + uuid.uuid4().hex


def arguments_as_text(call: dict[str, Any]) -> str:
    """Return the arguments of one of a reply's tool calls as JSON text."""
    return json.dumps(call["function"]["arguments"], ensure_ascii=False)
