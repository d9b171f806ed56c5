"""The requests, answers and errors of OpenAI's chat API."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from nemo_rl.chat.messages import Conversation, Messages, read_options, read_tools, read_turns
from nemo_rl.chat.prefix_cache import PrefixCache
from nemo_rl.chat.turn_ends import REASONING_FIELDS
from nemo_rl.data.rows import MAX_MESSAGES, Row, check_depth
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


class _Parameters(BaseModel):
    properties: dict[str, dict[str, Any] | bool] | None = None


class _Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: _Parameters | None = None


class _Tool(BaseModel):
    function: _Function


class ChatRequest(BaseModel):
    """Other fields are ignored. Those that shape the distribution would bias training, so they are the run's."""

    model: str | None = None
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)  # `ConversationReader` checks the new ones
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    functions: None = None  # the API before `tools`
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]] = Field([], max_length=MAX_STOPS)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _one_is_a_list_of_one(cls, stop: Any) -> Any:
        return [stop] if stop and isinstance(stop, str) else stop or []

    @field_validator("tools")
    @classmethod
    def _as_functions(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """Chat templates expect OpenAI's wrapper around a tool. Some clients leave it out."""
        wrapped = []
        for tool in tools or ():
            function = tool["function"] if "function" in tool else {key: tool[key] for key in tool if key != "type"}
            _Tool.model_validate({"function": function})
            is_whole = {"type", "function"} <= tool.keys()
            wrapped.append(tool if is_whole else {"type": "function", "function": function})
        return wrapped or None

    @classmethod
    def read(cls, body: bytes) -> Self:
        try:
            request = cls.model_validate(json.loads(body))
            check_depth([request.tools, request.chat_template_kwargs], _ORIGIN)
            return request
        except ValidationError as error:
            param = ".".join(map(str, (first := error.errors()[0])["loc"]))
            cause = "Use tools instead" if param == "functions" else first["msg"]
            raise ApiError(400, f"{param or 'The body'}: {cause}.", "invalid_value", param or None) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).", "invalid_json") from None


@dataclass
class ConversationReader:
    """Reads the requests of one episode. Each repeats the messages of an earlier one, and those are read only once."""

    has_developer_role: bool  # whether the chat template knows that role
    _recent: PrefixCache[Messages] = field(default_factory=PrefixCache)

    def read(self, request: ChatRequest) -> Conversation:
        """Raises `ApiError`."""
        entry = self._recent.find(request.messages)
        messages = list(entry.value) if entry else []
        row = Row({"tools": request.tools, "chat_template_kwargs": request.chat_template_kwargs}, _ORIGIN)
        try:
            for message in _read_messages(request.messages, len(messages)):
                if message["role"] == "developer" and not self.has_developer_role:
                    message["role"] = "system"
                elif message["role"] == "tool" and "name" not in message:
                    message |= _name_of_call(messages, message.get("tool_call_id"))
                messages.append(message)
            conversation = Conversation(messages, read_tools(row), read_options(row))
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", "messages") from None
        self._recent.add(request.messages, messages, entry)
        return conversation


def _read_messages(messages: list[Any], start: int) -> Messages:
    """Read the messages from `start` on."""
    new = messages[start:]
    if not all(isinstance(message, dict) for message in new):
        raise UserError(f'{_ORIGIN} has a message that is not an object. Write {{"role": ..., "content": ...}}.')
    check_depth(new, _ORIGIN)
    try:
        return read_turns(Row({"messages": new}, _ORIGIN), "messages", "user") if new else []
    except UserError:
        read_turns(Row({"messages": messages}, _ORIGIN), "messages", "user")  # its error has the message's number
        raise


def _name_of_call(earlier: Messages, call_id: Any) -> dict[str, str]:
    """The `name` of a tool's message, which some templates print and the API leaves out."""
    calls = (call for message in reversed(earlier) for call in reversed(message.get("tool_calls", ())))
    return next(({"name": call["function"]["name"]} for call in calls if str(call.get("id")) == str(call_id)), {})


def completion(request: ChatRequest, replies: Sequence[Reply], model: str) -> dict[str, Any]:
    prompt, sampled = replies[0].prompt.length, sum(len(reply.turn.completion.tokens) for reply in replies)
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
    parsed = reply.message
    calls = [
        call
        | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"], ensure_ascii=False)}}
        for call in parsed.get("tool_calls", ())
    ]
    message = {"role": "assistant", "content": parsed["content"] or (None if calls else "")}
    message |= {name: parsed[name] for name in REASONING_FIELDS if name in parsed}
    message |= {"tool_calls": calls} if calls else {}
    reason = "length" if reply.is_cut_off else "tool_calls" if calls else "stop"
    return {"index": index, "message": message, "logprobs": None, "finish_reason": reason}
