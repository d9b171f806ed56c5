"""Converting the content blocks and the tools of Anthropic's Messages API. See `anthropic_messages.py`."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any, Literal

from nemo_rl.chat.messages import Message, Messages
from nemo_rl.envs.endpoint.errors import invalid_value
from nemo_rl.envs.endpoint.turn_request import content_of, function_tool, image_part, tool_call, tool_result
from nemo_rl.envs.endpoint.validation import Fields, Name, as_list, read_as, read_by_type

# Claude Code begins its system prompt with such a block. The block has a hash that may change with every request, so
# each turn would fork.
_BILLING_BLOCK = "x-anthropic-billing-header:"


class _Tool(Fields):
    name: Name
    description: str | None = None
    input_schema: dict[str, Any]


class _Message(Fields):
    role: Literal["user", "assistant", "system"]
    content: Any


class _Text(Fields):
    text: str


class _Image(Fields):
    source: Any


class _Base64Source(Fields):
    media_type: str
    data: str


class _UrlSource(Fields):
    url: str  # only a data URL is read


class _Thinking(Fields):
    thinking: str


class _ToolUse(Fields):
    id: str
    name: str
    input: dict[str, Any]


class _ToolResult(Fields):
    tool_use_id: str
    content: Any = None


# The blocks that may stand in each place.
_SYSTEM_BLOCKS: dict[str, type[Fields]] = {"text": _Text}
_RESULT_BLOCKS: dict[str, type[Fields]] = {"text": _Text, "image": _Image}
_USER_BLOCKS: dict[str, type[Fields]] = {"text": _Text, "image": _Image, "tool_result": _ToolResult}
_ASSISTANT_BLOCKS: dict[str, type[Fields]] = {"text": _Text, "thinking": _Thinking, "tool_use": _ToolUse}

type _Blocks = list[tuple[Fields, str]]  # each block with its path in the body


def read_tool(given: Any, path: str) -> dict[str, Any]:
    """Convert one of a request's tools. Raises `ApiError`."""
    if isinstance(given, dict) and (given.get("type") == "function" or "function" in given):
        form = '{"name": ..., "description": ..., "input_schema": ...}'
        raise invalid_value(path, f"The tool is in OpenAI's format. In the Messages API, write {form}")
    advice = "The endpoint has no built-in or hosted tools. Give the tool an input_schema, and run it in the agent"
    tool = read_by_type({"custom": _Tool}, given, path, advice, default="custom")
    return function_tool(tool.name, tool.description, tool.input_schema, f"{path}.input_schema")


def read_messages(system: Any, given: list[Any], reasoning_field: str) -> Messages:
    """Convert a request's `system` and `messages`. Thinking goes into `reasoning_field`. Raises `ApiError`."""
    messages = [] if system is None else list(_system_messages(system, "system"))
    with_paths = [
        (read_as(_Message, message, f"messages.{index}"), f"messages.{index}.content")
        for index, message in enumerate(given)
    ]
    for role, run in groupby(with_paths, key=lambda pair: pair[0].role):
        if role == "assistant":  # several in a row are one turn
            blocks = [block for message, path in run for block in _blocks(message.content, path, _ASSISTANT_BLOCKS)]
            messages.append(_assistant_message(blocks, reasoning_field))
            continue
        convert = _user_messages if role == "user" else _system_messages
        for message, path in run:
            messages += convert(message.content, path)
    return messages


def _blocks(content: Any, path: str, allowed: dict[str, type[Fields]]) -> _Blocks:
    advice = "The endpoint has no documents, files or hosted tools. Send their content as text or images"
    return [
        (read_by_type(allowed, block, f"{path}.{index}", advice), f"{path}.{index}")
        for index, block in enumerate(as_list(content, path, "text"))
    ]


def _system_messages(content: Any, path: str) -> Iterator[Message]:
    """Yield one message, or none if there is no text."""
    texts = [block.text for block, _ in _blocks(content, path, _SYSTEM_BLOCKS) if isinstance(block, _Text)]
    if len(texts) > 1 and texts[0].startswith(_BILLING_BLOCK):
        del texts[0]
    if any(texts):
        yield {"role": "system", "content": "".join(texts)}


def _user_messages(content: Any, path: str) -> Iterator[Message]:
    """Yield a tool's message for each result, and a user's message for each stretch of other blocks."""
    blocks = _blocks(content, path, _USER_BLOCKS)
    if not blocks:
        yield {"role": "user", "content": ""}
    for are_results, run in groupby(blocks, key=lambda pair: isinstance(pair[0], _ToolResult)):
        if not are_results:
            yield {"role": "user", "content": _content(list(run))}
            continue
        for result, result_path in run:
            assert isinstance(result, _ToolResult)
            given = "" if result.content is None else result.content
            yield tool_result(result.tool_use_id, _content(_blocks(given, f"{result_path}.content", _RESULT_BLOCKS)))


def _assistant_message(blocks: _Blocks, reasoning_field: str) -> Message:
    message: Message = {"role": "assistant", "content": _content(blocks)}
    thoughts = [block.thinking for block, _ in blocks if isinstance(block, _Thinking)]
    if thoughts:
        message[reasoning_field] = "".join(thoughts)
    calls = [tool_call(block.id, block.name, block.input) for block, _ in blocks if isinstance(block, _ToolUse)]
    if calls:
        message["tool_calls"] = calls
    return message


def _content(blocks: _Blocks) -> str | list[dict[str, Any]]:
    """Make a message's content from the texts and images among the blocks."""
    parts: list[str | dict[str, Any]] = []
    for block, path in blocks:
        if isinstance(block, _Text):
            parts.append(block.text)
        elif isinstance(block, _Image):
            parts.append(image_part(_url_of(block.source, f"{path}.source")))
    return content_of(parts)


def _url_of(given: Any, path: str) -> str:
    sources: dict[str, type[_Base64Source | _UrlSource]] = {"base64": _Base64Source, "url": _UrlSource}
    source = read_by_type(sources, given, path, "The endpoint stores no files. Send the image in base64")
    return source.url if isinstance(source, _UrlSource) else f"data:{source.media_type};base64,{source.data}"
