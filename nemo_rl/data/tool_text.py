"""Rows whose tools, calls or results are written into the text of their messages, as Hermes's and xLAM's are.

The chat template writes all three in the model's own syntax. Text that has them already would show them twice, or
teach a syntax that no server parses.
"""

import re
from dataclasses import replace

from nemo_rl.chat.messages import Conversation, Message, Messages, read_call
from nemo_rl.chat.template import visible_text
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.data.rows import Row, unwrapped
from nemo_rl.data.tool_fields import with_usual_fields
from nemo_rl.errors import UserError

_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_CALL_TAG = re.compile(r"<(tool_?calls?|function_?calls?)>|\[TOOL_CALLS\]", re.IGNORECASE)
_TAGGED_RESULT = re.compile(r"\s*(<(\w+)>).*</\2>\s*", re.DOTALL)
_TAGGED_TOOLS = re.compile(r"<tools>((?:(?!<tools>).)*?)</tools>", re.DOTALL)
_TOOL_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']+)["']""")
_SENTENCE_END = re.compile(r"(?<=[.!?] )|(?<=\n)")


def with_structured_calls(conversation: Conversation, row: Row, encoder: Encoder) -> Conversation:
    """Take tools, calls and results out of the messages' text, so that the template writes each once."""
    conversation = with_usual_fields(conversation, row, encoder)
    converted = [_converted(message, conversation, row, encoder) for message in conversation.messages]
    messages = [message for replacements in converted for message in replacements]
    return replace(conversation, messages=messages, context=sum(map(len, converted[: conversation.context])))


def _converted(message: Message, conversation: Conversation, row: Row, encoder: Encoder) -> Messages:
    """The messages that take the place of one."""
    if message["role"] in ("tool", "ipython"):
        return _bare_results(message, conversation, row, encoder)
    if not conversation.tools:  # then the row's own text tells the model how to call, if at all
        return [message]
    if message["role"] == "assistant":
        return [_with_calls(message, row)]
    if message["role"] != "user" and (text := _without_tools(message["content"], conversation, row)) is not None:
        return [message | {"content": text}] if text else []
    _check_lists_no_tools(message, conversation, row)
    return [message]


def _tool_names(conversation: Conversation) -> list[str]:
    return [tool["function"]["name"] for tool in conversation.tools or [] if "function" in tool]


def _without_tools(text: str, conversation: Conversation, row: Row) -> str | None:
    """A system prompt without its `<tools>`, and without the sentences on its tags. None if it lists no tools so."""
    listed = {name for block in _TAGGED_TOOLS.findall(text) for name in _TOOL_NAME.findall(block)}
    if not listed:
        return None
    if missing := listed.difference(_tool_names(conversation)):
        raise UserError(
            f"{row.origin} lists the tool {min(missing)} in its system message, but not in 'tools'. Add it there."
        )
    sentences = _SENTENCE_END.split(_TAGGED_CALL.sub("<tool_call>", _TAGGED_TOOLS.sub("<tools>", text)))
    return "".join(sentence for sentence in sentences if "<tool" not in sentence).strip()


def _check_lists_no_tools(message: Message, conversation: Conversation, row: Row) -> None:
    names, text = _tool_names(conversation), message["content"]
    if not names or not all(name in text for name in names):
        return
    has_schemas = all(re.search(rf"""["']name["']\s*:\s*["']{re.escape(name)}["']""", text) for name in names)
    if "<tools>" in text or (has_schemas and "parameters" in text):
        raise UserError(
            f"{row.origin} lists its tools in a message of the {message['role']} and in 'tools', so the model would "
            "see them twice. Remove the list from the message."
        )


def _bare_results(message: Message, conversation: Conversation, row: Row, encoder: Encoder) -> Messages:
    """A message for each result that stands between Hermes's tags, or between tags that the template writes too."""
    if not (tagged := _TAGGED_RESULT.fullmatch(message["content"])):
        return [message]
    tag, name = tagged.groups()
    if tag not in str(encoder.tokenizer.chat_template) and not (name == "tool_response" and conversation.tools):
        return [message]
    result = re.compile(rf"{tag}(.*?)</{name}>", re.DOTALL)
    if result.sub("", message["content"]).strip():
        raise UserError(
            f"{row.origin} has text between results in {tag} tags, which the chat template would write again. Give "
            "each result as a message of the role tool, without tags."
        )
    return [message | {"content": text.strip()} for text in result.findall(message["content"])]


def _with_calls(message: Message, row: Row) -> Message:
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
                "in the message's tool_calls, or remove the row."
            )
    if not calls:
        return message
    if "tool_calls" in message:
        raise UserError(f"{row.origin} has calls both in an answer's text and in tool_calls. Keep one.")
    calls = [read_call(call, row, row.origin) for call in calls]
    return message | {"content": (reasoning + beside).strip(), "tool_calls": calls}


def _is_call(value: object) -> bool:
    function = value.get("function", value) if isinstance(value, dict) else None
    if not isinstance(function, dict) or not function.keys() <= _CALL_KEYS:
        return False
    return isinstance(function.get("name"), str) and bool(function.keys() & {"arguments", "parameters"})
