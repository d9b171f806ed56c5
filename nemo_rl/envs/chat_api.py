"""The requests, answers and errors of OpenAI's chat API."""

import hashlib
import json
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from nemo_rl.data.messages import Conversation, read_options, read_tools, read_turns
from nemo_rl.data.rows import Row, check_depth
from nemo_rl.data.turn_ends import REASONING_FIELDS
from nemo_rl.envs.transcript import Reply
from nemo_rl.errors import UserError

MAX_CHOICES, MAX_STOPS, MAX_STOP_CHARACTERS = 16, 16, 1000
_ORIGIN = "The request"


class ApiError(Exception):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code = status, code
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class ChatRequest(BaseModel):
    """Other fields are ignored. Those that shape the distribution would bias training, so they are the run's."""

    model: str | None = None
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    functions: None = None  # the API before `tools`
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]] = Field([], max_length=MAX_STOPS)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    seed: int | None = None  # it only tells a new request from a retry
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, stop: Any) -> Any:
        return [stop] if stop and isinstance(stop, str) else stop or []

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            check_depth([values := json.loads(body)], _ORIGIN)
            return cls.model_validate(values)
        except ValidationError as error:
            param = ".".join(map(str, (first := error.errors()[0])["loc"]))
            cause = "Use tools instead" if param == "functions" else first["msg"]
            raise ApiError(400, f"{param or 'The body'}: {cause}.", "invalid_value", param or None) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).", "invalid_json") from None

    @property
    def identity(self) -> bytes:
        """The same for a request and its retries."""
        values = self.model_dump(exclude={"model", "stream", "stream_options"})
        return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()

    def conversation(self, has_developer_role: bool) -> Conversation:
        row = Row({name: getattr(self, name) for name in ("messages", "tools", "chat_template_kwargs")}, _ORIGIN)
        try:
            conversation = Conversation(read_turns(row, "messages", "user"), read_tools(row), read_options(row))
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", "messages") from None
        names: dict[str, str] = {}
        for message in conversation.messages:
            names |= {str(call.get("id")): call["function"]["name"] for call in message.get("tool_calls", ())}
            if message["role"] == "developer" and not has_developer_role:
                message["role"] = "system"
            elif message["role"] == "tool" and (name := names.get(str(message.get("tool_call_id")))):
                message.setdefault("name", name)  # which some templates print, and the API leaves out
        return conversation


def completion(request: ChatRequest, replies: Sequence[Reply], model: str) -> dict[str, Any]:
    prompt, sampled = len(replies[0].prompt.tokens), sum(len(own.turn.completion.tokens) for own in replies)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model or model,
        "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
        "usage": {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled},
    }


def events(request: ChatRequest, whole: dict[str, Any]) -> Iterator[str]:
    """A completion as the server-sent events of a stream."""
    head = {key: whole[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    chunks: list[dict[str, Any]] = []
    for choice in whole["choices"]:
        message = dict(choice["message"])
        deltas = [{"role": message.pop("role"), "content": ""}]
        calls, content = message.pop("tool_calls", []), message.pop("content")
        deltas += [{name: value} for name, value in (message | {"content": content}).items() if value]
        deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls)]
        for delta in (*deltas, {}):
            reason = None if delta else choice["finish_reason"]
            chunks.append({"choices": [{"index": choice["index"], "delta": delta, "finish_reason": reason}]})
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": whole["usage"]})
    yield from (f"data: {json.dumps(head | chunk)}\n\n" for chunk in chunks)
    yield "data: [DONE]\n\n"


def _choice(index: int, reply: Reply) -> dict[str, Any]:
    own = reply.message
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in own.get("tool_calls", ())
    ]
    message = {"role": "assistant", "content": own["content"] or (None if calls else "")}
    message |= {name: own[name] for name in REASONING_FIELDS if name in own} | ({"tool_calls": calls} if calls else {})
    reason = "length" if reply.is_cut_off else "tool_calls" if calls else "stop"
    return {"index": index, "message": message, "logprobs": None, "finish_reason": reason}
