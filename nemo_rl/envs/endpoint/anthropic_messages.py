"""Anthropic's Messages API: POST /v1/messages and its `count_tokens`. `anthropic_input.py` reads the blocks."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from pydantic import Field, PositiveInt

from nemo_rl.envs.endpoint.anthropic_input import read_messages, read_tool
from nemo_rl.envs.endpoint.errors import ApiError, ThreadUnsupported, unsupported
from nemo_rl.envs.endpoint.exchange import EpisodeContext, new_id, server_sent_event
from nemo_rl.envs.endpoint.turn_request import TurnRequest, refuse_results_without_calls
from nemo_rl.envs.endpoint.validation import Fields, StopStrings, read_as, refuse_fields, schema_field
from nemo_rl.envs.transcript import Reply

type _Block = dict[str, Any]

_SIGNATURE = "unsigned"  # of each thinking block. Clients drop a block without one. The endpoint does not check it
_UNSUPPORTED_FIELDS = {
    "mcp_servers": "Connect to the servers in the agent, and offer their tools as tools",
    "container": "Run the code in the agent",
    "compaction": "Compact the messages in the agent",
}


class _ToolChoice(Fields):
    type: str


class _Prompt(Fields):
    """The fields that a request for a message and a request to count tokens have in common."""

    system: Any = None
    messages: list[Any] = Field(min_length=1)
    tools: list[Any] | None = None
    tool_choice: _ToolChoice | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class _Settings(Fields):
    model: str | None = None
    max_tokens: PositiveInt
    stop_sequences: StopStrings | None = None
    stream: bool | None = None


def read_prompt(given: Any, context: EpisodeContext) -> TurnRequest:
    """Read the fields of a request that decide the tokens of its prompt. Raises `ApiError`."""
    body = read_as(_Prompt, given)
    if given.get("thread"):
        raise ThreadUnsupported
    refuse_fields(given, _UNSUPPORTED_FIELDS)
    messages = read_messages(body.system, body.messages, context.chat.parser.reasoning_field)
    refuse_results_without_calls(messages, "messages")
    return TurnRequest(
        messages=messages,
        tools=[read_tool(tool, f"tools.{index}") for index, tool in enumerate(body.tools or ())],
        template_options=body.chat_template_kwargs,
        parses_calls=not body.tool_choice or body.tool_choice.type != "none",
        schema_field=schema_field(given, "output_config.format", "output_format"),
    )


class MessagesExchange:
    """Implements `Exchange` for the Messages API."""

    def __init__(self, given: Any, context: EpisodeContext) -> None:
        prompt = read_prompt(given, context)
        if prompt.messages[-1]["role"] == "assistant":  # in this API, the model would have to continue that message
            raise unsupported("messages", "Prefilling the assistant's turn is not supported. End with a user's message")
        settings = read_as(_Settings, given)
        self.request = replace(
            prompt, max_tokens=settings.max_tokens, stop=settings.stop_sequences or (), stream=bool(settings.stream)
        )
        self._header = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": settings.model or context.model,
        }

    def response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        (reply,) = replies
        usage = _usage(reply.prompt.token_count, reply.token_count)
        return self._header | _ending(reply) | {"content": list(_content_blocks(reply)), "usage": usage}

    def opening_events(self, prompt_tokens: int) -> Iterator[str]:
        empty: dict[str, Any] = {"content": [], "stop_reason": None, "stop_sequence": None}
        yield _event("message_start", message=self._header | empty | {"usage": _usage(prompt_tokens, 0)})

    def keep_alive_events(self) -> Iterator[str]:
        yield _event("ping")

    def closing_events(self, replies: Sequence[Reply]) -> Iterator[str]:
        (reply,) = replies
        for index, block in enumerate(_content_blocks(reply)):
            empty_block, deltas = _split_block(block)
            yield _event("content_block_start", index=index, content_block=empty_block)
            for delta in deltas:
                yield _event("content_block_delta", index=index, delta=delta)
            yield _event("content_block_stop", index=index)
        yield _event("message_delta", delta=_ending(reply), usage=_usage(reply.prompt.token_count, reply.token_count))
        yield _event("message_stop")

    def error_events(self, error: ApiError) -> Iterator[str]:
        yield server_sent_event(error.for_anthropic())


def _event(kind: str, **fields: Any) -> str:
    return server_sent_event({"type": kind, **fields})


def _content_blocks(reply: Reply) -> Iterator[_Block]:
    """Split a turn into its reasoning, its text and its calls. A turn without calls has a text, even if empty."""
    if reply.reasoning is not None:
        yield {"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE}
    calls = reply.message.get("tool_calls", ())
    if reply.message["content"] or not calls:
        yield {"type": "text", "text": reply.message["content"]}
    for call in calls:
        function = call["function"]
        yield {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def _split_block(block: _Block) -> tuple[_Block, list[dict[str, Any]]]:
    """Return a block as a stream opens it, and the deltas that complete it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        arguments = json.dumps(block["input"], ensure_ascii=False)
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    deltas = [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": block["signature"]},
    ]
    return block | {"thinking": "", "signature": ""}, deltas


def _ending(reply: Reply) -> dict[str, Any]:
    """Say why a turn has ended."""
    if reply.turn.stop_reason == "max_total_sequence_length":
        reason = "model_context_window_exceeded"
    elif reply.is_cut_off:
        reason = "max_tokens"
    elif "tool_calls" in reply.message:
        reason = "tool_use"
    elif reply.stop_string is not None:
        return {"stop_reason": "stop_sequence", "stop_sequence": reply.stop_string}
    else:
        reason = "end_turn"
    return {"stop_reason": reason, "stop_sequence": None}


def _usage(input_tokens: int, output_tokens: int) -> dict[str, int]:
    cache = {"cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, **cache}
