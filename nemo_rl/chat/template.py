"""Rendering one conversation with the chat template, and refusing it if the template loses any of it."""

import json
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, Self

from nemo_rl.chat.literal import BREAK, broken
from nemo_rl.chat.messages import Conversation, Messages
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.errors import UserError, first_line

MARK = "\ufdd0"  # Unicode reserves it for a program's internal use
# Put into a word, it keeps a template from acting on that word. Rendering takes it out again.
VEIL = "\ufdd2"


class TemplateError(UserError):
    """The chat template fails on a conversation, or loses a part of it. `problem` is the message without its remedy."""

    problem: str


@dataclass(frozen=True)
class Template:
    """The chat template, bound to a conversation whose text cannot turn into special tokens."""

    encoder: Encoder
    origin: str
    messages: Messages
    tools: list[dict[str, Any]] | None
    options: dict[str, Any]

    @classmethod
    def of(cls, encoder: Encoder, conversation: Conversation, origin: str) -> Self:
        for message in conversation.messages:
            if reserved := [character for character in (MARK, BREAK, VEIL) if character in message["content"]]:
                raise UserError(f"{origin} has U+{ord(reserved[0]):X}, which is no character of Unicode. Remove it.")
        messages = [broken(message, encoder.stays_text(message["role"])) for message in conversation.messages]
        tools = broken(conversation.tools, encoder.stays_text("system"))
        template = cls(encoder, origin, messages, tools, {**encoder.options, **conversation.options})
        if any("tool_calls" in message for message in messages):
            try:
                template.render()
            except UserError:  # DeepSeek's templates want arguments as text
                return replace(template, messages=[_with_calls(message, _arguments_as_text) for message in messages])
        return template

    def render(self, messages: Messages | None = None, **options: bool) -> str:
        tokenizer, messages = self.encoder.tokenizer, self.messages if messages is None else messages
        try:
            text = tokenizer.apply_chat_template(messages, self.tools, tokenize=False, **self.options, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise self._error(f"The chat template fails on {self.origin} ({first_line(error)}).") from error
        # A template that writes arguments as Python prints them spells the break out.
        return text.replace(VEIL, "").replace(ascii(BREAK)[1:-1], BREAK)

    def check_whole(self, text: str, learned: Collection[int] = ()) -> None:
        """Refuse `text` if it lacks a tool, a call or a message. `learned` are the positions of the answers to learn.

        Templates drop reasoning on purpose, and some count the text beside an earlier call as that.
        """
        for tool in self.tools or []:
            if (name := str(tool.get("function", tool).get("name", ""))) not in text:
                raise self._error(f"The chat template leaves out the tool {name} of {self.origin}.")
        # A name or a message may stand in the text for another reason, so each gets a label of its own.
        labels: dict[str, str] = {}

        def label(what: str) -> str:
            labels[new := f"zq{len(labels)}qz"] = what
            return new

        def labelled_call(function: dict[str, Any]) -> dict[str, Any]:
            name, arguments = function["name"] + label("a tool call"), function["arguments"]
            own = label(f"the arguments of a call to {function['name']}")
            return {"name": name, "arguments": arguments + own if isinstance(arguments, str) else {own: own}}

        labelled = [_with_calls(message, labelled_call) for message in self.messages]
        for index, message in enumerate(labelled):
            has_calls = "tool_calls" in message
            if visible_text(message) and (index in learned or not has_calls):
                what = "the text beside a tool call" if has_calls else f"a message of the {message['role']}"
                labelled[index] = message | {"content": message["content"] + label(what)}
        rendered = self.render(labelled)
        if lost := set(labels).difference(f"zq{part.partition('qz')[0]}qz" for part in rendered.split("zq")[1:]):
            what = next(what for name, what in labels.items() if name in lost)
            raise self._error(f"The chat template leaves out {what} of {self.origin}.")

    @property
    def remedy(self) -> str:
        return f"Change the row, data.system_prompt or {self.encoder.section}.tokenizer.chat_template."

    def _error(self, problem: str) -> TemplateError:
        error = TemplateError(f"{problem} {self.remedy}")
        error.problem = problem
        return error


def visible_text(message: dict[str, Any]) -> str:
    """A message's content, without the assistant's reasoning."""
    content: str = message["content"]
    return (content.rpartition("</think>")[2] if message["role"] == "assistant" else content).strip()


def _arguments_as_text(function: dict[str, Any]) -> dict[str, Any]:
    return {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}


def _with_calls(message: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    calls = [call | {"function": call["function"] | change(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message
