"""Tools and calls in other fields than `tools` and `tool_calls`, where a chat template would not look for them.

OpenAI's earlier API has `functions` beside the messages. OLMo's data has `functions` and `function_calls` on a message.
"""

import ast
from contextlib import suppress
from dataclasses import replace
from typing import Any

from nemo_rl.chat.messages import Conversation, Message, read_call, read_tools
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.data.rows import Row, is_blank, unwrapped
from nemo_rl.errors import UserError

_JSON_CONSTANTS = {"true": True, "false": False, "null": None}


def with_usual_fields(conversation: Conversation, row: Row, encoder: Encoder) -> Conversation:
    """Move all tools to the conversation's `tools`, and all calls to their message's `tool_calls`."""
    conversation = replace(conversation, messages=[_with_tool_calls(message, row) for message in conversation.messages])
    if column := functions_column(row):
        conversation = _with_tools(conversation, row.columns[column], row)
    elif row.get("functions") and not conversation.tools and any("tool_calls" in m for m in conversation.messages):
        raise UserError(f"{row.origin} has calls, but 'functions' is no list of JSON schemas. Write it as one.")
    for field in ("tools", "functions"):
        listed = [message[field] for message in conversation.messages if not is_blank(message.get(field))]
        if not listed:
            continue
        messages = [{key: value for key, value in message.items() if key != field} for message in conversation.messages]
        without_field = replace(conversation, messages=messages)
        if not _render_differently(conversation, without_field, row, encoder):  # some templates do read the field
            conversation = without_field
            for tools in listed:
                conversation = _with_tools(conversation, tools, row)
    return conversation


def functions_column(row: Row) -> str | None:
    """The column `functions`, if it has schemas of tools. A data set of code may have something else there."""
    value = unwrapped(row.get("functions"), row.origin)
    first = unwrapped(value[0], row.origin) if isinstance(value, list) and value else value
    is_schema = isinstance(first, dict) and bool(first.keys() & {"function", "parameters", "description"})
    return row.find("functions") if is_schema else None


def _with_tools(conversation: Conversation, listed: Any, row: Row) -> Conversation:
    tools = conversation.tools or []
    more = read_tools(replace(row, columns={"tools": listed})) or []
    return replace(conversation, tools=[*tools, *(tool for tool in more if tool not in tools)] or None)


def _render_differently(first: Conversation, second: Conversation, row: Row, encoder: Encoder) -> bool:
    with suppress(UserError):
        return Template.of(encoder, first, row.origin).render() != Template.of(encoder, second, row.origin).render()
    return False


def _with_tool_calls(message: Message, row: Row) -> Message:
    if "function_calls" not in message:
        return message
    message = dict(message)
    calls = unwrapped(message.pop("function_calls"), row.origin)
    if is_blank(calls) or "tool_calls" in message:
        return message
    if isinstance(calls, str):
        try:
            calls = [_python_call(statement) for statement in ast.parse(calls.strip()).body]
        except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise UserError(
                f"{row.origin} has 'function_calls' that cannot be read. Write one call to a line, as in "
                'search(query="x"), or give them as JSON in the message\'s tool_calls.'
            ) from None
    calls = calls if isinstance(calls, list) else [calls]
    return message | {"tool_calls": [read_call(call, row, row.origin) for call in calls]}


def _python_call(statement: ast.stmt) -> dict[str, Any]:
    """Read `name(key=value)`, whose values are literals of Python or of JSON. Nothing is run."""
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not isinstance(call, ast.Call) or call.args or not all(keyword.arg for keyword in call.keywords):
        raise ValueError("not a call with named arguments")
    arguments = {keyword.arg: ast.literal_eval(_JsonConstants().visit(keyword.value)) for keyword in call.keywords}
    return {"name": ast.unparse(call.func), "arguments": arguments}


class _JsonConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_JSON_CONSTANTS[node.id]) if node.id in _JSON_CONSTANTS else node
