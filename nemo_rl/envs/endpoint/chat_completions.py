"""OpenAI's chat completions: POST /v1/chat/completions."""

import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, Field, PositiveInt, field_validator

from nemo_rl.chat.messages import REASONING_FIELDS
from nemo_rl.envs.endpoint.errors import ApiError, unsupported
from nemo_rl.envs.endpoint.exchange import EpisodeContext, arguments_as_text, new_id, server_sent_event
from nemo_rl.envs.endpoint.turn_request import OWN_TOOLS, TurnRequest, function_tool
from nemo_rl.envs.endpoint.validation import Fields, Name, StopStrings, read_as, read_by_type, schema_field
from nemo_rl.envs.transcript import Reply

MAX_CHOICES = 16  # the largest `n` of a request
_SERVER_KEYS = ("type", "strict", "cache_control")  # keys of a function that are meant for the server, not the model


class _StreamOptions(BaseModel):
    include_usage: bool | None = None


class _Function(BaseModel):
    name: Name
    description: str | None = None
    parameters: Any = None


class _Body(BaseModel):
    model: str | None = None
    messages: list[Any] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    functions: Any = None  # the deprecated form of `tools`, which is refused
    web_search_options: Any = None  # refused. Even an empty object turns the hosted search on
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: StopStrings = []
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


def read_tool(tool: dict[str, Any], path: str) -> dict[str, Any]:
    """Read a tool, with or without its `function` wrapper. Raises `ApiError`."""
    read_by_type({"function": Fields}, tool, path, OWN_TOOLS, default="function")
    if "function" in tool:
        tool, path = tool["function"], f"{path}.function"
    function = read_as(_Function, tool, path)
    result = function_tool(function.name, function.description, function.parameters, f"{path}.parameters")
    # Some templates read keys that the API does not have, such as `return`.
    result["function"] |= {key: tool[key] for key in tool if key not in (*_Function.model_fields, *_SERVER_KEYS)}
    return result


class ChatExchange:
    """Implements `Exchange` for chat completions."""

    def __init__(self, given: Any, context: EpisodeContext) -> None:
        body = read_as(_Body, given)
        if body.functions is not None:
            raise unsupported("functions", "Use tools instead")
        if body.web_search_options is not None:
            raise unsupported("web_search_options", OWN_TOOLS)
        self.request = TurnRequest(
            messages=body.messages,
            tools=[read_tool(tool, f"tools.{index}") for index, tool in enumerate(body.tools or ())],
            template_options=body.chat_template_kwargs,
            parses_calls=body.tool_choice != "none",
            max_tokens=body.max_completion_tokens or body.max_tokens,
            stop=body.stop,
            choice_count=body.n or 1,
            stream=bool(body.stream),
            schema_field=schema_field(given, "response_format"),
        )
        self._streams_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._header = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": body.model or context.model}

    def response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        prompt_tokens = replies[0].prompt.token_count
        completion_tokens = sum(reply.token_count for reply in replies)
        return self._header | {
            "object": "chat.completion",
            "choices": [_choice(index, reply) for index, reply in enumerate(replies)],
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            },
        }

    def opening_events(self, prompt_tokens: int) -> Iterator[str]:
        for index in range(self.request.choice_count):
            yield self._delta(index, {"role": "assistant", "content": ""})

    def keep_alive_events(self) -> Iterator[str]:
        yield ": keep-alive\n\n"  # a comment, since this protocol has no event for it

    def closing_events(self, replies: Sequence[Reply]) -> Iterator[str]:
        response = self.response(replies)
        for index, choice in enumerate(response["choices"]):
            message = choice["message"]
            for name in (*REASONING_FIELDS, "content"):
                if message.get(name):
                    yield self._delta(index, {name: message[name]})
            for call_index, call in enumerate(message.get("tool_calls", ())):
                yield self._delta(index, {"tool_calls": [call | {"index": call_index}]})
            yield self._delta(index, {}, choice["finish_reason"])
        if self._streams_usage:
            yield self._chunk(choices=[], usage=response["usage"])
        yield "data: [DONE]\n\n"

    def error_events(self, error: ApiError) -> Iterator[str]:
        yield server_sent_event(error.for_openai())

    def _delta(self, index: int, delta: dict[str, Any], finish_reason: str | None = None) -> str:
        return self._chunk(choices=[{"index": index, "delta": delta, "finish_reason": finish_reason}])

    def _chunk(self, **fields: Any) -> str:
        return server_sent_event(self._header | {"object": "chat.completion.chunk"} | fields)


def _choice(index: int, reply: Reply) -> dict[str, Any]:
    calls = []
    for call in reply.message.get("tool_calls", ()):
        arguments = arguments_as_text(call)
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
