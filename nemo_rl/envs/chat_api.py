"""The JSON formats of OpenAI's chat API, for `endpoint.py`: parsing requests, and building responses and errors."""

import json
import time
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, Field, PositiveInt, ValidationError, field_validator

from nemo_rl.base.image_sources import source_of
from nemo_rl.chat.images import carries_image, has_image_parts, is_image_part
from nemo_rl.chat.messages import REASONING_FIELDS, Conversation, Messages
from nemo_rl.chat.rendering import PrefixCache
from nemo_rl.chat.values import check_depth, map_strings
from nemo_rl.data.columns import read_options, read_tools, read_turns
from nemo_rl.data.rows import MAX_MESSAGES, Row
from nemo_rl.envs.content import without_marks
from nemo_rl.envs.image_intake import ImageIntake
from nemo_rl.envs.transcript import Reply
from nemo_rl.errors import UserError

MAX_CHOICES = 16  # the largest `n` of a request
MAX_STOPS = 16  # stop strings in a request
MAX_STOP_CHARACTERS = 1000  # in each stop string
_ORIGIN = "The request"  # how error messages about a request's content begin


class ApiError(Exception):
    """Refuses a request with an HTTP `status`. `code` and `param` are the fields of OpenAI's error object."""

    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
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
    """The body of POST /v1/chat/completions.

    Fields that are not listed here are ignored. Some, such as `temperature`, would bias training, so the run's settings
    apply instead.
    """

    model: str | None = None
    messages: list[Any] = Field(min_length=1, max_length=MAX_MESSAGES)  # `ConversationReader` checks the new ones
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    functions: None = None  # the deprecated form of `tools`, which is refused
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]] = Field([], max_length=MAX_STOPS)
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    @field_validator("stop", mode="before")
    @classmethod
    def _accept_a_single_string(cls, stop: Any) -> Any:
        if not stop:
            return []
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _wrap_tools(cls, tools: list[dict[str, Any]] | None) -> list[dict[str, Any]] | None:
        """Wrap each tool as {"type": "function", "function": ...}, which templates expect and some clients omit."""
        wrapped = []
        for tool in tools or ():
            function = tool["function"] if "function" in tool else {key: tool[key] for key in tool if key != "type"}
            _Tool.model_validate({"function": function})
            is_wrapped = "type" in tool and "function" in tool
            wrapped.append(tool if is_wrapped else {"type": "function", "function": function})
        return wrapped or None

    @classmethod
    def read(cls, body: bytes) -> Self:
        """Parse and validate a request's body. Raises `ApiError`."""
        try:
            request = cls.model_validate(json.loads(body))
            check_depth([request.tools, request.chat_template_kwargs], _ORIGIN)
            return request
        except ValidationError as error:
            first_error = error.errors()[0]
            param = ".".join(map(str, first_error["loc"]))
            cause = "Use tools instead" if param == "functions" else first_error["msg"]
            raise ApiError(400, f"{param or 'The body'}: {cause}.", "invalid_value", param or None) from None
        except (ValueError, RecursionError) as error:
            raise ApiError(400, f"The body is not valid JSON ({error}).", "invalid_json") from None

    async def read_images(self, intake: ImageIntake) -> int:
        """Replace each data URL in the messages by its `Image`, and return how many characters the URLs had.

        The episode keeps its recent requests, which from then on share one object for each image. Raises `ApiError`.
        """
        url_characters = 0
        try:
            for number, message in enumerate(self.messages, 1):
                if isinstance(message, dict):
                    url_characters += await _read_images_of(message, intake, f"{_ORIGIN}, message {number}")
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", "messages") from None
        return url_characters


async def _read_images_of(message: dict[str, Any], intake: ImageIntake, origin: str) -> int:
    """`ChatRequest.read_images`, for one message. Raises `UserError`."""
    content = message.get("content")
    parts = content if isinstance(content, list) else [content]
    if not any(map(is_image_part, parts)):
        return 0
    check_depth(parts, origin)
    if message.get("role") == "tool" and not _has_tool_images(parts, intake):
        message["content"] = json.dumps(content, ensure_ascii=False)
        return 0
    url_characters = 0
    message["content"] = []
    for part in parts:
        if not is_image_part(part):
            message["content"].append(map_strings(part, without_marks))
            continue
        url = source_of(part)
        if not isinstance(url, str):
            example = '{"type": "image_url", "image_url": {"url": "data:image/png;base64,..."}}'
            raise UserError(f"{origin} has an image part without a data URL. Write {example}.")
        url_characters += len(url)
        message["content"].append({"type": "image", "image": await intake.read_url(url, origin)})
    return url_characters


def _has_tool_images(parts: list[Any], intake: ImageIntake) -> bool:
    """Whether a tool's result has images. For a model that reads only text, MCP's and TRL's parts are plain JSON."""
    images = [part for part in parts if carries_image(part) and (intake.takes_images or part["type"] != "image")]
    return bool(images) and has_image_parts(parts, "tool")


@dataclass
class ConversationReader:
    """Validates the messages of one episode's requests. The messages that a request repeats are not read again."""

    has_developer_role: bool  # whether the chat template knows that role
    _recent: PrefixCache[Messages] = field(default_factory=PrefixCache)

    def read(self, request: ChatRequest) -> Conversation:
        """Return the request's conversation in the form that chat templates take. Raises `ApiError`."""
        entry = self._recent.find(request.messages)
        messages = list(entry.value) if entry else []
        row = Row({"tools": request.tools, "chat_template_kwargs": request.chat_template_kwargs}, _ORIGIN)
        try:
            for message in _read_messages(request.messages, len(messages)):
                if message["role"] == "developer" and not self.has_developer_role:
                    message["role"] = "system"
                elif message["role"] == "tool" and "name" not in message:
                    # Some templates print the tool's name, which the API leaves out.
                    name = _called_tool_name(messages, message.get("tool_call_id"))
                    if name is not None:
                        message["name"] = name
                messages.append(message)
            conversation = Conversation(messages, read_tools(row), read_options(row))
        except UserError as error:
            raise ApiError(400, str(error), "invalid_value", "messages") from None
        self._recent.add(request.messages, messages, entry)
        return conversation


def _read_messages(messages: list[Any], start: int) -> Messages:
    """Validate and convert the messages from index `start` on. Raises UserError."""
    new = messages[start:]
    if not all(isinstance(message, dict) for message in new):
        raise UserError(f'{_ORIGIN} has a message that is not an object. Write {{"role": ..., "content": ...}}.')
    check_depth(new, _ORIGIN)
    try:
        return read_turns(Row({"messages": new}, _ORIGIN), "messages", "user") if new else []
    except UserError:
        # Fail again on the whole list, so that the error has the right message number.
        read_turns(Row({"messages": messages}, _ORIGIN), "messages", "user")
        raise


def _called_tool_name(earlier: Messages, call_id: Any) -> str | None:
    """Return the name of the tool in the latest call with this id."""
    for message in reversed(earlier):
        for call in reversed(message.get("tool_calls", ())):
            if str(call.get("id")) == str(call_id):
                return call["function"]["name"]
    return None


def completion_response(request: ChatRequest, replies: Sequence[Reply], model: str) -> dict[str, Any]:
    """Build the API's `chat.completion` object, with one choice for each reply."""
    prompt_tokens = replies[0].prompt.token_count
    completion_tokens = sum(len(reply.turn.completion.tokens) for reply in replies)
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model or model,
        "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
        },
    }


def stream_events(request: ChatRequest, response: dict[str, Any]) -> Iterator[str]:
    """Split a result of `completion_response` into the server-sent events of a stream."""
    chunks: list[dict[str, Any]] = []
    for choice in response["choices"]:
        for delta in _deltas(choice["message"]):
            chunks.append({"choices": [{"index": choice["index"], "delta": delta, "finish_reason": None}]})
        chunks.append({"choices": [{"index": choice["index"], "delta": {}, "finish_reason": choice["finish_reason"]}]})
    if request.stream_options and request.stream_options.include_usage:
        chunks.append({"choices": [], "usage": response["usage"]})

    header = {key: response[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    for chunk in chunks:
        yield f"data: {json.dumps(header | chunk)}\n\n"
    yield "data: [DONE]\n\n"


def _deltas(message: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Split a message into its role, its reasoning, its content and each of its tool calls, in this order."""
    yield {"role": message["role"], "content": ""}
    for name in (*REASONING_FIELDS, "content"):
        if message.get(name):
            yield {name: message[name]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [call | {"index": index}]}


def _choice(index: int, reply: Reply) -> dict[str, Any]:
    calls = []
    for call in reply.message.get("tool_calls", ()):
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)  # the API has them as JSON text
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})

    message: dict[str, Any] = {"role": "assistant", "content": reply.message["content"] or ""}
    message |= {name: reply.message[name] for name in REASONING_FIELDS if name in reply.message}
    finish_reason = "stop"
    if calls:
        message["content"] = message["content"] or None
        message["tool_calls"] = calls
        finish_reason = "tool_calls"
    if reply.is_cut_off:
        finish_reason = "length"
    return {"index": index, "message": message, "logprobs": None, "finish_reason": finish_reason}
