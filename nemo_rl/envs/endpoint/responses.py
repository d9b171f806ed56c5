"""OpenAI's Responses API: POST /v1/responses. `responses_input.py` reads the input items and the tools."""

import time
from collections.abc import Iterator, Sequence
from itertools import count, pairwise
from typing import Any

from pydantic import PositiveInt

from nemo_rl.chat.messages import Messages
from nemo_rl.envs.endpoint.errors import ApiError, invalid_value
from nemo_rl.envs.endpoint.exchange import EpisodeContext, arguments_as_text, new_id, server_sent_event
from nemo_rl.envs.endpoint.responses_input import CUSTOM_ARGUMENT, NOT_STORED, read_items, read_tools
from nemo_rl.envs.endpoint.system_messages import with_joined_instructions
from nemo_rl.envs.endpoint.turn_request import TurnRequest, refuse_results_without_calls
from nemo_rl.envs.endpoint.validation import Fields, read_as, refuse_deep_nesting, refuse_fields, schema_field
from nemo_rl.envs.transcript import Reply

type _Item = dict[str, Any]

_UNSUPPORTED_FIELDS = {
    "background": "Wait for the response, or stream it",
    "conversation": "Use previous_response_id, or send the whole input",
    "prompt": "Send the text of the stored prompt as instructions",
}
# For each type of item: the field that a stream sends as a delta, and how the names of those events begin.
_STREAMED_FIELDS = {
    "reasoning": ("text", "response.reasoning_text"),
    "message": ("text", "response.output_text"),
    "function_call": ("arguments", "response.function_call_arguments"),
    "custom_tool_call": ("input", "response.custom_tool_call_input"),
}


class _Body(Fields):
    model: str | None = None
    instructions: str | None = None
    input: Any = None
    previous_response_id: str | None = None
    store: bool | None = None
    tools: list[Any] | None = None
    tool_choice: Any = None
    max_output_tokens: PositiveInt | None = None
    metadata: dict[str, str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    stream: bool | None = None


class ResponsesExchange:
    """Implements `Exchange` for the Responses API."""

    def __init__(self, given: Any, context: EpisodeContext) -> None:
        body = read_as(_Body, given)
        refuse_fields(given, _UNSUPPORTED_FIELDS)
        self._context = context
        refuse_deep_nesting([body.tools], "tools")  # the response repeats them, with any keys that are not read
        tools = list(read_tools(body.tools or []))
        self._tools = {tool.for_template["function"]["name"]: tool for tool in tools}
        self._messages = _read_messages(body, context)  # without the instructions, which no later request inherits
        instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
        request = TurnRequest(
            messages=[*instructions, *self._messages],
            tools=[tool.for_template for tool in tools],
            template_options=body.chat_template_kwargs,
            parses_calls=body.tool_choice != "none",
            max_tokens=body.max_output_tokens,
            stream=bool(body.stream),
            messages_field="input",
            schema_field=schema_field(given, "text.format"),
        )
        self.request = with_joined_instructions(request, context.chat.encoder)
        self._sequence_numbers = count()
        self._in_progress: dict[str, Any] = {  # the response, until its turn is sampled
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or context.model,
            "status": "in_progress",
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "instructions": body.instructions,
            "previous_response_id": body.previous_response_id,
            "store": body.store is not False,
            "tools": body.tools or [],
            "tool_choice": "auto" if self.request.parses_calls else "none",
            "parallel_tool_calls": True,
            "max_output_tokens": body.max_output_tokens,
            "metadata": body.metadata or {},
        }

    def response(self, replies: Sequence[Reply]) -> dict[str, Any]:
        (reply,) = replies
        status = "incomplete" if reply.is_cut_off else "completed"
        output = list(self._output_items(reply, status))
        if self._in_progress["store"]:
            (message,) = read_items(output, self._context)
            self._context.store.add(self._in_progress["id"], self._messages, message, output)
        return self._in_progress | {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if reply.is_cut_off else None,
            "output": output,
            "usage": self._usage(reply),
        }

    def opening_events(self, prompt_tokens: int) -> Iterator[str]:
        yield self._event("response.created", response=self._in_progress)
        yield self._event("response.in_progress", response=self._in_progress)

    def keep_alive_events(self) -> Iterator[str]:
        # Some clients, such as Codex, wait for an event, and would time out on comments. This one is sent often, so it
        # does not repeat the long fields.
        yield self._event("response.in_progress", response=self._in_progress | {"instructions": None, "tools": []})

    def closing_events(self, replies: Sequence[Reply]) -> Iterator[str]:
        response = self.response(replies)
        for index, item in enumerate(response["output"]):
            yield from self._item_events(item, index)
        yield self._event(f"response.{response['status']}", response=response)

    def error_events(self, error: ApiError) -> Iterator[str]:
        # The event's type has the fields at the top level, but OpenAI's client raises only for a nested `error`.
        yield self._event("error", code=error.code, message=str(error), param=error.param, **error.for_openai())
        failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
        yield self._event("response.failed", response=self._in_progress | failure)

    def _output_items(self, reply: Reply, status: str) -> Iterator[_Item]:
        """Split a turn into its reasoning, its text and its calls. A turn without calls has a text, even if empty."""
        if reply.reasoning is not None:
            item_id = new_id("rs_")
            self._context.store.reasoning[item_id] = reply.reasoning
            yield {
                "type": "reasoning",
                "id": item_id,
                "summary": [],
                "content": [{"type": "reasoning_text", "text": reply.reasoning}],
                "encrypted_content": item_id,
            }
        calls = reply.message.get("tool_calls", ())
        if reply.message["content"] or not calls:
            text = {"type": "output_text", "text": reply.message["content"], "annotations": [], "logprobs": []}
            yield {"type": "message", "id": new_id("msg_"), "role": "assistant", "status": status, "content": [text]}
        self._context.store.previous_calls |= {later["id"]: earlier["id"] for earlier, later in pairwise(calls)}
        yield from map(self._call_item, calls)

    def _call_item(self, call: dict[str, Any]) -> _Item:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        tool = self._tools.get(name)  # the model may have made the name up
        item = {"call_id": call["id"], "name": name, "status": "completed"}
        if tool and tool.namespace:
            item |= {"name": tool.name, "namespace": tool.namespace}
        if not (tool and tool.is_custom):
            return item | {"type": "function_call", "id": new_id("fc_"), "arguments": arguments_as_text(call)}
        text = arguments.get(CUSTOM_ARGUMENT)
        if not isinstance(text, str):  # the agent's tool gets to tell the model what is wrong
            text = arguments_as_text(call)
        self._context.store.custom_arguments[call["id"], text] = arguments
        return item | {"type": "custom_tool_call", "id": new_id("ctc_"), "input": text}

    def _usage(self, reply: Reply) -> dict[str, Any]:
        reasoning_tokens = 0
        if reply.reasoning:  # the parser gives only its text, so this is an estimate
            tokens = self._context.chat.encoder.tokenizer.encode(reply.reasoning, add_special_tokens=False)
            reasoning_tokens = min(len(tokens), reply.token_count)
        return {
            "input_tokens": reply.prompt.token_count,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.token_count,
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": reply.prompt.token_count + reply.token_count,
        }

    def _item_events(self, item: _Item, index: int) -> Iterator[str]:
        """Stream an item: first without its text, then the text as one delta, and then the whole item."""
        name, prefix = _STREAMED_FIELDS[item["type"]]
        place = {"item_id": item["id"], "output_index": index}
        part = item["content"][0] if "content" in item else None  # a call has no parts
        text = (part or item)[name]
        emptied: _Item = {"content": []} if part else {name: ""}
        logprobs: dict[str, Any] = {"logprobs": []} if item["type"] == "message" else {}

        yield self._event(
            "response.output_item.added", output_index=index, item=item | emptied | {"status": "in_progress"}
        )
        if part:
            place["content_index"] = 0
            yield self._event("response.content_part.added", **place, part=part | {name: ""})
        yield self._event(f"{prefix}.delta", **place, **logprobs, delta=text)
        yield self._event(f"{prefix}.done", **place, **logprobs, **{name: text})
        if part:
            yield self._event("response.content_part.done", **place, part=part)
        yield self._event("response.output_item.done", output_index=index, item=item)

    def _event(self, kind: str, **fields: Any) -> str:
        return server_sent_event({"type": kind, "sequence_number": next(self._sequence_numbers), **fields})


def _read_messages(body: _Body, context: EpisodeContext) -> Messages:
    """Return the conversation of the previous response, if the request names one, and then the request's input."""
    earlier: Messages | None = []
    if body.previous_response_id is not None:
        earlier = context.store.conversation(body.previous_response_id)
    if earlier is None:
        message = f"Previous response with id {body.previous_response_id!r:.80} not found. {NOT_STORED}"
        raise ApiError(400, message, "previous_response_not_found", "previous_response_id")

    items = [{"role": "user", "content": body.input}] if isinstance(body.input, str) else body.input
    if not isinstance(items, list | None):
        raise invalid_value("input", "Input should be a string or a list")
    messages = [*earlier, *read_items(items or [], context)]
    if not messages:
        raise invalid_value("input", "Give at least one message, or a previous_response_id")
    refuse_results_without_calls(messages, "input")
    return messages
