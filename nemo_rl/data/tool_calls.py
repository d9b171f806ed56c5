"""Moving a row's tools, calls and results to where a chat template looks for them, so that it writes each once.

A template reads the conversation's `tools` and a message's `tool_calls`, and writes them in the model's syntax. Data
sets also keep them in two other ways:

- In other fields. OpenAI's earlier API has `functions` beside the messages, and OLMo's data has `functions` and
  `function_calls` on a message. A template would leave those out.
- In the text of messages, as Hermes's and xLAM's data do. The model would see the tools twice, or learn a syntax that
  no server parses.
"""

import ast
import re
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nemo_rl.chat.messages import Conversation, Message, Messages, read_call
from nemo_rl.chat.template import Template, visible_text
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.chat.values import decode_if_json, is_blank
from nemo_rl.data.columns import read_tools
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_ANY_CALL_TAG = re.compile(r"<(tool_?calls?|function_?calls?)>|\[TOOL_CALLS\]", re.IGNORECASE)
_TAGGED_RESULT = re.compile(r"\s*(<(\w+)>).*</\2>\s*", re.DOTALL)
_TAGGED_TOOLS = re.compile(r"<tools>((?:(?!<tools>).)*?)</tools>", re.DOTALL)
_TOOL_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)["']""")
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")


def with_structured_calls(conversation: Conversation, row: Row, encoder: Encoder) -> Conversation:
    """Return a row's conversation with all tools in `tools`, all calls in `tool_calls`, and results without tags.

    Raises `UserError` for tools or calls in a form that cannot be moved.
    """
    conversation = _with_standard_fields(conversation, row, encoder)
    messages: Messages = []
    context = 0
    for index, message in enumerate(conversation.messages):
        messages += _without_tool_text(message, conversation, row, encoder)
        if index < conversation.context:
            context = len(messages)
    return replace(conversation, messages=messages, context=context)


def functions_column(row: Row) -> str | None:
    """Return the row's name for its `functions` column if that holds tool schemas, or else None.

    A data set of code may have something else under that name.
    """
    value = decode_if_json(row.get("functions"), row.origin)
    first = decode_if_json(value[0], row.origin) if isinstance(value, list) and value else value
    is_schema = isinstance(first, dict) and bool(first.keys() & {"function", "parameters", "description"})
    return row.find("functions") if is_schema else None


def _with_standard_fields(conversation: Conversation, row: Row, encoder: Encoder) -> Conversation:
    """Move tools and calls from fields such as `functions` and `function_calls` to `tools` and `tool_calls`."""
    messages = [_with_function_calls_moved(message, row) for message in conversation.messages]
    conversation = replace(conversation, messages=messages)

    column = functions_column(row)
    if column:
        conversation = _with_more_tools(conversation, row.columns[column], row)
    elif row.get("functions") and not conversation.tools and any("tool_calls" in message for message in messages):
        raise UserError(f"{row.origin} has calls, but 'functions' is no list of JSON schemas. Write it as one.")

    for field in ("tools", "functions"):
        tool_lists = [message[field] for message in conversation.messages if not is_blank(message.get(field))]
        if not tool_lists:
            continue
        messages = [_without_key(message, field) for message in conversation.messages]
        without_field = replace(conversation, messages=messages)
        template_reads_field = _render_differently(conversation, without_field, row, encoder)
        if not template_reads_field:
            conversation = without_field
            for tools in tool_lists:
                conversation = _with_more_tools(conversation, tools, row)
    return conversation


def _without_key(message: Message, name: str) -> Message:
    return {key: value for key, value in message.items() if key != name}


def _with_more_tools(conversation: Conversation, schemas: Any, row: Row) -> Conversation:
    """Add the tools in `schemas` to the conversation, except those that it already has."""
    tools = conversation.tools or []
    more_tools = read_tools(replace(row, columns={"tools": schemas})) or []
    new_tools = [tool for tool in more_tools if tool not in tools]
    return replace(conversation, tools=tools + new_tools or None)


def _render_differently(first: Conversation, second: Conversation, row: Row, encoder: Encoder) -> bool:
    with suppress(UserError):
        return Template.of(encoder, first, row.origin).render() != Template.of(encoder, second, row.origin).render()
    return False


def _with_function_calls_moved(message: Message, row: Row) -> Message:
    """Turn OLMo's `function_calls`, which are JSON or lines of Python, into `tool_calls`."""
    if "function_calls" not in message:
        return message
    calls = decode_if_json(message["function_calls"], row.origin)
    message = _without_key(message, "function_calls")
    if is_blank(calls) or "tool_calls" in message:
        return message
    if isinstance(calls, str):
        try:
            calls = [_read_python_call(statement) for statement in ast.parse(calls.strip()).body]
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise UserError(
                f"{row.origin} has 'function_calls' that cannot be read. Write one call to a line, as in "
                'search(query="x"), or give them as JSON in the message\'s tool_calls.'
            ) from None
    calls = calls if isinstance(calls, list) else [calls]
    return message | {"tool_calls": [read_call(call, row.origin, row.null_filled) for call in calls]}


def _read_python_call(statement: ast.stmt) -> dict[str, Any]:
    """Read `name(key=value)`, whose values are literals of Python or of JSON. Nothing is run."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError("not a call with named arguments")
    arguments = {keyword.arg: ast.literal_eval(_JsonConstants().visit(keyword.value)) for keyword in call.keywords}
    return {"name": ast.unparse(call.func), "arguments": arguments}


class _JsonConstants(ast.NodeTransformer):
    """Turns the names true, false and null into Python's constants."""

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node


def _without_tool_text(message: Message, conversation: Conversation, row: Row, encoder: Encoder) -> Messages:
    """Take tools, calls or the tags of results out of a message's text. Return the messages that replace it."""
    if message["role"] in ("tool", "ipython"):
        return _untagged_results(message, conversation, row, encoder)
    if not conversation.tools:  # any instructions on calling tools are then only in the text, so keep it
        return [message]
    if message["role"] == "assistant":
        return [_with_text_calls_moved(message, row)]
    if message["role"] != "user":
        text = _system_text_without_tools(message["content"], conversation, row)
        if text is not None:
            return [message | {"content": text}] if text else []
    _check_lists_no_tools(message, conversation, row)
    return [message]


def _tool_names(conversation: Conversation) -> list[str]:
    return [tool["function"]["name"] for tool in conversation.tools or [] if "function" in tool]


def _system_text_without_tools(text: str, conversation: Conversation, row: Row) -> str | None:
    """Remove a system prompt's `<tools>` and its sentences about such tags. None if it lists no tools between tags."""
    listed: set[str] = set()
    for block in _TAGGED_TOOLS.findall(text):
        listed.update(_TOOL_NAME.findall(block))
    if not listed:
        return None
    missing = listed.difference(_tool_names(conversation))
    if missing:
        raise UserError(
            f"{row.origin} lists the tool {min(missing)} in its system message, but not in 'tools'. Add it there."
        )
    # Shrink each block to its opening tag, so that it is removed with the sentence around it.
    text = _TAGGED_TOOLS.sub("<tools>", text)
    text = _TAGGED_CALL.sub("<tool_call>", text)
    return "".join(sentence for sentence in _SENTENCE_END.split(text) if "<tool" not in sentence).strip()


def _check_lists_no_tools(message: Message, conversation: Conversation, row: Row) -> None:
    """Refuse a message whose text has the schemas of all the conversation's tools."""
    names = _tool_names(conversation)
    text = message["content"]
    if not names or not all(name in text for name in names):
        return
    has_schemas = all(re.search(rf"""["']name["']\s*:\s*["']{re.escape(name)}["']""", text) for name in names)
    if "<tools>" in text or (has_schemas and "parameters" in text):
        raise UserError(
            f"{row.origin} lists its tools in a message of the {message['role']} and in 'tools', so the model would "
            "see them twice. Remove the list from the message."
        )


def _untagged_results(message: Message, conversation: Conversation, row: Row, encoder: Encoder) -> Messages:
    """Split a tool's message into one message per tagged result, without the tags.

    This applies to Hermes's `<tool_response>` tags, and to tags that the chat template would write again.
    """
    tagged = _TAGGED_RESULT.fullmatch(message["content"])
    if not tagged:
        return [message]
    tag, tag_name = tagged.groups()
    is_hermes = tag_name == "tool_response" and conversation.tools
    if tag not in str(encoder.tokenizer.chat_template) and not is_hermes:
        return [message]
    result = re.compile(rf"{tag}(.*?)</{tag_name}>", re.DOTALL)
    if result.sub("", message["content"]).strip():
        raise UserError(
            f"{row.origin} has text between results in {tag} tags, which the chat template would write again. Give "
            "each result as a message of the role tool, without tags."
        )
    return [message | {"content": text.strip()} for text in result.findall(message["content"])]


def _with_text_calls_moved(message: Message, row: Row) -> Message:
    """Move the calls in an answer's text to `tool_calls`. The whole text may be JSON calls, or have Hermes's tags."""
    text = visible_text(message)
    reasoning = message["content"].rstrip().removesuffix(text)
    decoded = decode_if_json(text, row.origin)
    calls = decoded if isinstance(decoded, list) else [decoded]
    if calls and all(map(_is_call, calls)):
        other_text = ""
    else:
        calls = [decode_if_json(call, row.origin) for call in _TAGGED_CALL.findall(text)]
        other_text = _TAGGED_CALL.sub("", text)
        if _ANY_CALL_TAG.search(other_text) or not all(map(_is_call, calls)):
            raise UserError(
                f"{row.origin} has a tool call written into an answer's text, in a form that cannot be read. Give it "
                "in the message's tool_calls, or remove the row."
            )
    if not calls:
        return message
    if "tool_calls" in message:
        raise UserError(f"{row.origin} has calls both in an answer's text and in tool_calls. Keep one.")
    tool_calls = [read_call(call, row.origin, row.null_filled) for call in calls]
    return message | {"content": (reasoning + other_text).strip(), "tool_calls": tool_calls}


def _is_call(value: object) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not function.keys() <= _CALL_KEYS:
        return False
    return isinstance(function.get("name"), str) and bool(function.keys() & {"arguments", "parameters"})
