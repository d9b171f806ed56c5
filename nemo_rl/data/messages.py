"""Conversations as chat templates expect them, from the forms that data sets store."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from nemo_rl.data.rows import MAX_MESSAGES, Row, as_text, is_blank, unwrapped
from nemo_rl.errors import UserError

type Messages = list[dict[str, Any]]

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}

_ARGUMENTS = ("arguments", "parameters", "args", "input")
_PYTHON_MESSAGES = ("[{'role':", "[{'content':", "[{'from':")


@dataclass(frozen=True)
class Conversation:
    """An assistant's turn with `"weight": 0` is context, not an answer to learn."""

    messages: Messages
    tools: list[dict[str, Any]] | None = None

    def with_system(self, text: str | None) -> Self:
        """Unless it has a system message of its own."""
        if text is None or self.messages[0]["role"] in ("system", "developer"):
            return self
        return replace(self, messages=[{"role": "system", "content": text}, *self.messages])


def read_turns(row: Row, column: str, role: str) -> Messages:
    """A column of messages, or of text that becomes one turn of `role`."""
    value = row.columns[column]
    if holds_messages(row, column):
        turns = unwrapped(value, row.origin)
        if len(turns) > MAX_MESSAGES:
            raise UserError(f"{row.origin} has more than {MAX_MESSAGES:,} messages. Split or remove the row.")
        return [_message(turn, row, f"{row.origin}, message {n} of {column!r}") for n, turn in enumerate(turns, 1)]
    if (text := "" if is_blank(value) else as_text(value)) is None:
        raise UserError(f'{row.origin}: {column!r} must be text, or a list of {{"role": ..., "content": ...}}.')
    if text.startswith(_PYTHON_MESSAGES):
        raise UserError(f"{row.origin}: {column!r} holds messages as Python prints them. Save them as JSON.")
    return [{"role": role, "content": text}]


def holds_messages(row: Row, column: str) -> bool:
    value = row.columns[column]
    turns = unwrapped(value, row.origin)
    if not isinstance(turns, list) or not turns:
        return False
    first = unwrapped(turns[0], row.origin)
    # Text that happens to be JSON, such as a structured answer, stays text.
    return isinstance(first, dict) and (
        isinstance(value, list) or {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
    )


def read_tools(row: Row) -> list[dict[str, Any]] | None:
    if not (tools := unwrapped(row.get("tools"), row.origin)):
        return None
    tools = [unwrapped(tool, row.origin) for tool in tools] if isinstance(tools, list) else [tools]
    if not all(isinstance(tool, dict) and isinstance(tool.get("function") or tool, dict) for tool in tools):
        raise UserError(f"{row.origin}: 'tools' must be a list of JSON schemas.")
    return [_without_nulls(tool, keep=() if row.null_filled else ("default", "const")) for tool in tools]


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
    if message.get("weight", 1) not in (0, 1):
        raise UserError(f"{origin} has the weight {message['weight']!r:.40}. Give 0 or 1.")
    message = {"role": _ROLES[speaker], "content": _content(content, _ROLES[speaker], origin), **message}
    if calls:
        message["tool_calls"] = [_call(call, row, origin) for call in (calls if isinstance(calls, list) else [calls])]
    return message


def _content(content: Any, role: str, origin: str) -> str:
    if content is None:
        return ""
    if (text := as_text(content)) is not None:
        return text
    if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
        return "".join(part["text"] for part in content)
    if role == "tool":
        return json.dumps(content, ensure_ascii=False, default=str)
    raise UserError(f"{origin} has content that is not text. Images, audio and objects are not supported.")


def _call(call: Any, row: Row, origin: str) -> dict[str, Any]:
    call = unwrapped(call, origin)
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise UserError(f'{origin} has a tool call with no name. Write {{"name": ..., "arguments": ...}}.')
    arguments = next((function[key] for key in _ARGUMENTS if function.get(key) is not None), None)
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
