"""Rows whose tools, calls or results are written into the text of their messages, as Hermes's and xLAM's are.

The chat template writes all three in the model's own syntax. Text that has them already would show them twice, or
teach a syntax that no server parses.
"""

import re
from dataclasses import replace

from nemo_rl.data.messages import Conversation, Message, read_call
from nemo_rl.data.rows import Row, unwrapped
from nemo_rl.data.template import visible_text
from nemo_rl.data.tokenizer import Encoder
from nemo_rl.errors import UserError

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_CALL_TAG = re.compile(r"<(tool_?calls?|function_?calls?)>|\[TOOL_CALLS\]", re.IGNORECASE)
_TAGGED_RESULT = re.compile(r"\s*(<(\w+)>).*</\2>\s*", re.DOTALL)
_OR_KEEP = "To train on the text as it is, set data.keep_tool_text=true."


def with_structured_calls(conversation: Conversation, row: Row, encoder: Encoder) -> Conversation:
    """Turn the calls in answers into `tool_calls`. Refuse tools and results that the template would write again."""
    for message in conversation.messages:
        if message["role"] in ("tool", "ipython"):
            _check_result_is_bare(message, row, encoder)
        elif message["role"] != "assistant":
            _check_lists_no_tools(message, conversation, row)
    if not conversation.tools:  # then the row's own text tells the model how to call, if at all
        return conversation
    messages = [_with_calls(message, row) for message in conversation.messages]
    return replace(conversation, messages=messages)


def _check_lists_no_tools(message: Message, conversation: Conversation, row: Row) -> None:
    names = [tool["function"]["name"] for tool in conversation.tools or [] if "function" in tool]
    text = message["content"]
    if not names or not all(name in text for name in names):
        return
    has_schemas = all(re.search(rf"""["']name["']\s*:\s*["']{re.escape(name)}["']""", text) for name in names)
    if "<tools>" in text or (has_schemas and "parameters" in text):
        raise UserError(
            f"{row.origin} lists its tools in a message of the {message['role']} and in 'tools', so the model would "
            f"see them twice. Remove the list from the message. {_OR_KEEP}"
        )


def _check_result_is_bare(message: Message, row: Row, encoder: Encoder) -> None:
    if (tag := _TAGGED_RESULT.fullmatch(message["content"])) and tag[1] in str(encoder.tokenizer.chat_template):
        raise UserError(
            f"{row.origin} has a tool's result in {tag[1]} tags, which the chat template would write again. Give each "
            f"result as a message of the role tool, without tags. {_OR_KEEP}"
        )


def _with_calls(message: Message, row: Row) -> Message:
    if message["role"] != "assistant":
        return message
    text = visible_text(message)
    reasoning = message["content"].rstrip().removesuffix(text)
    whole = unwrapped(text, row.origin)
    calls = whole if isinstance(whole, list) else [whole]
    if calls and all(map(_is_call, calls)):
        beside = ""
    else:
        calls = [unwrapped(call, row.origin) for call in _TAGGED_CALL.findall(text)]
        beside = _TAGGED_CALL.sub("", text)
        if _CALL_TAG.search(beside) or not all(map(_is_call, calls)):
            raise UserError(
                f"{row.origin} has a tool call written into an answer's text, in a form that cannot be read. Give it "
                f"in the message's tool_calls. {_OR_KEEP}"
            )
    if not calls:
        return message
    if "tool_calls" in message:
        raise UserError(f"{row.origin} has calls both in an answer's text and in tool_calls. Keep one. {_OR_KEEP}")
    calls = [read_call(call, row, row.origin) for call in calls]
    return message | {"content": (reasoning + beside).strip(), "tool_calls": calls}


def _is_call(value: object) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not function.keys() <= _CALL_KEYS:
        return False
    return isinstance(function.get("name"), str) and bool(function.keys() & {"arguments", "parameters"})
