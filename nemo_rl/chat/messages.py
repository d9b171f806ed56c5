"""Conversations as chat templates expect them, from the forms that data sets store."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from nemo_rl.data.rows import MAX_MESSAGES, Row, as_text, is_blank, unwrapped
from nemo_rl.errors import UserError

type Message = dict[str, Any]
type Messages = list[Message]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}

_ARGUMENTS = ("arguments", "parameters", "args", "input")
# The names under which data sets say whether, or how much, a message is learned.
_WEIGHTS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask"),
    *("train", "training", "trainable", "learn"),
)
_EXCLUSIONS = ("masked", "ignore")  # their opposites
MEDIA = re.compile(r"(image|img|video|audio)s?(_(path|url|file)s?)?|pixel_values")
_PARTIAL_WEIGHTS = ("train_detail", "training_detail")
MAX_WEIGHT = 1e6
# Arguments of `apply_chat_template` that decide what is rendered and returned, and so are ours to set.
_OUR_OPTIONS = (
    *("messages", "conversation", "tools", "chat_template", "add_generation_prompt", "continue_final_message"),
    *("tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask", "self"),
)
# Messages or their text parts as they are printed, in any kind of quotes.
_PRINTED_OPENING = re.compile(r"""(?:[\s\[("']|array|list)*\{\s*\\?["']""")
_PRINTED_ROLE = re.compile(rf"""["'](role|from|type)\\?["']\s*:\s*\\?["']({"|".join(_ROLES)}|text)\\?["']""", re.I)
_PRINTED_CONTENT = re.compile(r"""["'](content|value|text|tool_calls|function_call)\\?["']\s*:""")


@dataclass(frozen=True)
class Conversation:
    """Messages with their tools. A message's `weight`, if it has one, scales the loss of its tokens."""

    messages: Messages
    tools: list[dict[str, Any]] | None = None
    options: dict[str, Any] = field(default_factory=dict)  # keyword arguments for the chat template
    context: int = 0  # so many messages are a prompt, whose answers are not learned

    def with_system(self, text: str | None) -> Self:
        """Put a system message first, unless the conversation has one of its own."""
        if text is None or self.messages[0]["role"] in ("system", "developer"):
            return self
        messages = [{"role": "system", "content": text}, *self.messages]
        return replace(self, messages=messages, context=self.context and self.context + 1)


def read_turns(row: Row, column: str, role: str) -> Messages:
    """Read a column as messages. Plain text becomes one message of `role`."""
    value = row.columns[column]
    if holds_messages(row, column):
        turns = _listed(value, row.origin)
        if len(turns) > MAX_MESSAGES:
            raise UserError(f"{row.origin} has more than {MAX_MESSAGES:,} messages. Split or remove the row.")
        return [_message(turn, row, f"{row.origin}, message {n} of {column!r}") for n, turn in enumerate(turns, 1)]
    if isinstance(value, dict) and isinstance(value.get("text"), list):  # SQuAD's answers, of which the first is taken
        value = next(iter(value["text"]), None)
    if (text := "" if is_blank(value) else as_text(value)) is None:
        raise UserError(f'{row.origin}: {column!r} must be text, or a list of {{"role": ..., "content": ...}}.')
    check_not_printed_messages(text, row, column)
    return [{"role": role, "content": text}]


def check_not_printed_messages(text: str, row: Row, column: str) -> None:
    """Refuse a cell with messages that are not valid JSON, such as pandas writes. They would be learned as text."""
    is_like_messages = _PRINTED_OPENING.match(text) and _PRINTED_ROLE.search(text) and _PRINTED_CONTENT.search(text)
    if is_like_messages and not row.may_be_suspect and isinstance(unwrapped(text, row.origin), str):
        raise UserError(
            f"{row.origin}: {column!r} holds messages as Python prints them, or as broken JSON. Save them as JSON; "
            'in pandas, with to_json(orient="records", lines=True).'
        )


def holds_messages(row: Row, column: str) -> bool:
    value = row.columns[column]
    turns = _listed(value, row.origin)
    if not isinstance(turns, list) or not turns:
        return False
    first = unwrapped(turns[0], row.origin)
    # Text that happens to be JSON, such as a structured answer, stays text.
    shapes = ({"role", "content"}, {"role", "tool_calls"}, {"role", "function_call"}, {"from", "value"})
    return isinstance(first, dict) and (isinstance(value, list) or any(keys <= first.keys() for keys in shapes))


def has_roles(row: Row, column: str) -> bool:
    """Whether a column is meant as messages, however well or badly they are written."""
    return bool(re.search(r"""["'](role|from)\\?["']\s*:""", str(row.columns[column])))


def _listed(value: Any, origin: str) -> Any:
    """Decode a column's JSON, and wrap a single message in a list."""
    if not isinstance(decoded := unwrapped(value, origin), dict):
        return decoded
    speakers = [decoded[key] for key in ("role", "from") if key in decoded]
    return [decoded] if speakers and (decoded is value or str(speakers[0]).lower() in _ROLES) else decoded


def check_asks_something(conversation: Conversation, row: Row) -> None:
    """Refuse a conversation whose answers have only empty messages to go by."""
    prompts = [message["content"] for message in conversation.messages if message["role"] != "assistant"]
    if prompts and not any(map(str.strip, prompts)) and not row.may_be_suspect:
        raise UserError(f"{row.origin}: every message of the user is empty. Fill or remove the row.")


def read_options(row: Row) -> dict[str, Any]:
    options = unwrapped(row.get("chat_template_kwargs"), row.origin) or {}
    if not isinstance(options, dict):
        raise UserError(
            f"{row.origin}: 'chat_template_kwargs' must be an object, such as {{\"enable_thinking\": false}}."
        )
    options = {name: {"true": True, "false": False}.get(str(own).lower(), own) for name, own in options.items()}
    check_template_options(options, row.origin)
    return _without_nulls(options)


def check_template_options(options: Mapping[str, Any], origin: str) -> None:
    if ours := [name for name in options if name in _OUR_OPTIONS]:
        raise UserError(f"{origin}: chat_template_kwargs cannot set {ours[0]}, on which the targets rest. Remove it.")
    for name, value in options.items():
        if str(name).startswith("enable_") and not isinstance(value, bool | None):  # templates test `is false`
            raise UserError(f"{origin}: chat_template_kwargs.{name} must be true or false, not {value!r:.40}.")


def read_tools(row: Row, as_written: bool = False) -> list[dict[str, Any]] | None:
    """Read the `tools` of a row or a request. Unless `as_written`, each gets the form that a server renders."""
    if not (tools := unwrapped(row.get("tools"), row.origin)):
        return None
    tools = [unwrapped(tool, row.origin) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function") or tool, dict) for tool in tools):
        raise UserError(f"{row.origin}: 'tools' must be a list of JSON schemas.")
    tools = [_without_nulls(tool, keep=() if row.null_filled else ("default", "const")) for tool in tools]
    return tools if as_written else [_wrapped_tool(tool, row.origin) for tool in tools]


def _wrapped_tool(tool: dict[str, Any], origin: str) -> dict[str, Any]:
    """Give a tool the `function` wrapper of OpenAI's chat API, which chat templates are written for."""
    if "function" in tool:
        function = tool["function"] or {}
    elif "name" not in tool and tool.get("type", "function") != "function":  # built into the template
        return tool
    else:
        function = {key: value for key, value in tool.items() if key != "type"}
    renamed = {"input_schema": "parameters", "inputSchema": "parameters"}  # Anthropic's name, and MCP's
    function = {renamed.get(key, key): value for key, value in function.items()}
    if not isinstance(function.get("name"), str) or not function["name"]:
        raise UserError(f'{origin} has a tool with no name. Write {{"name": ..., "parameters": ...}}.')
    if "parameters" in function:  # a table keeps a schema as JSON text
        function = function | {"parameters": unwrapped(function["parameters"], origin)}
    return {"type": "function", "function": function}


def _message(turn: Any, row: Row, origin: str) -> dict[str, Any]:
    turn = unwrapped(turn, origin)
    message = {key: value for key, value in turn.items() if value is not None} if isinstance(turn, dict) else {}
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        cause = f"has the unknown role {speaker!r:.40}" if speaker else "has no role"
        raise UserError(f"{origin} {cause}. Give it a role: system, user, assistant or tool.")
    content = message.pop("content") if "content" in message else message.pop("value", None)
    calls = unwrapped(message.pop("tool_calls", None) or message.pop("function_call", None), origin)
    if speaker == "function_call":
        content, calls = None, unwrapped(content, origin)
    if content is None and not calls and not turn.keys() & {"content", "value"}:
        raise UserError(f"{origin} has no content: its keys are {', '.join(turn)}.")
    if partial := [name for name in _PARTIAL_WEIGHTS if message.get(name)]:
        raise UserError(f"{origin} has {partial[0]!r}, but a message is learned whole. Give input_ids and loss_mask.")
    if media := [name for name in message if MEDIA.fullmatch(str(name)) and message[name]]:
        raise UserError(f"{origin} has {media[0]!r}, but only text is trained on. Remove the row.")
    if "mask" in message:
        raise UserError(f"{origin} has 'mask', which may mean to learn it or not to. Name it 'loss' or 'masked'.")
    weights = [_weight(message.pop(name), name, origin) for name in _WEIGHTS if name in message]
    weights += [0.0 for name in _EXCLUSIONS if _weight(message.pop(name, 0), name, origin)]
    if weights := weights + [0.0] * (message.get("label") is False):
        message["weight"] = math.prod(set(weights))
    message = {"role": _ROLES[speaker], "content": _content(content, _ROLES[speaker], origin), **message}
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [read_call(call, row, origin) for call in calls]
    return message


def _weight(value: Any, name: str, origin: str) -> float:
    try:
        weight = float({"true": 1, "false": 0}.get(value.strip().lower(), value) if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        weight = math.nan
    if not 0 <= weight <= MAX_WEIGHT:
        raise UserError(f"{origin} has the {name} {value!r:.40}. Give true, false or a number from 0 to a million.")
    return weight


def _content(content: Any, role: str, origin: str) -> str:
    if content is None:
        return ""
    if (text := as_text(content)) is not None:
        return text
    parts = [content] if isinstance(content, dict) and content.get("type") == "text" else content
    if isinstance(parts, list) and None not in (texts := [_text_of(part, role) for part in parts]):
        keys = {key for part in parts if isinstance(part, dict) for key in _without_nulls(part)}
        if flags := [name for name in (*_WEIGHTS, *_EXCLUSIONS) if name in keys]:
            raise UserError(f"{origin} has {flags[0]!r} on a part, but is learned whole. Give input_ids and loss_mask.")
        return "".join(map(str, texts))
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise UserError(f"{origin} has content that is not text, such as an image. Reasoning goes in reasoning_content.")


def _text_of(part: Any, role: str) -> str | None:
    """Return the text of one part of a message's content, or None. A tool's list of strings stays a list."""
    if not isinstance(part, dict):
        return part if isinstance(part, str) and role != "tool" else None
    is_typed = part.get("type") in ("text", "input_text", "output_text")
    names = ("text", "value", "content") if is_typed else ("text",) * (role == "tool" or not part.get("type"))
    return next((part[name] for name in names if isinstance(part.get(name), str)), None)


def read_call(call: Any, row: Row, origin: str) -> dict[str, Any]:
    """Read one tool call, in the form that chat templates expect."""
    call = unwrapped(call, origin)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'{origin} has a tool call with no name. Write {{"name": ..., "arguments": ...}}.')
    arguments = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None)
    while isinstance(arguments, str) and arguments.lstrip().startswith('"'):  # JSON that was encoded again
        try:
            arguments = json.loads(arguments)
        except ValueError:
            break
    if isinstance(arguments, dict) and row.null_filled:
        arguments = _without_nulls(arguments)
    if not isinstance(arguments := {} if is_blank(arguments) else unwrapped(arguments, origin), dict):
        raise UserError(f"{origin}: the arguments of {function['name']} are not a JSON object.")
    identity = {} if call.get("id") is None else {"id": call["id"]}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [_without_nulls(item, keep) for item in value] if isinstance(value, list) else value
