"""Telling a broken tool call from an answer or a sound call, by how the chat template itself writes calls.

Parsers are lenient: they leave a call in the wrong syntax as text, or return the part of it that they understand.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Self

from nemo_rl.chat.call_formats import Tools
from nemo_rl.chat.messages import Conversation, Message, Messages
from nemo_rl.chat.reasoning import REASONING_TAG
from nemo_rl.chat.template import Template
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.chat.turn_ends import any_of
from nemo_rl.errors import UserError

_QUESTION, _NEXT = "Is it zqasked?", "It is zqanswered."
_TAG = re.compile(r'<[^<>="\n]+[>=]|\[/?[A-Z_]+\]')  # such as </tool_call>, <function= or [TOOL_CALLS]
_NAME = re.compile(r"[\w.:/-]+")
_WORD = re.compile(r"\\u[0-9a-f]{4}|\\x[0-9a-f]{2}|\b([a-z_]\w*)", re.ASCII)  # an escape is no word
_CONSTANTS = {"none", "null", "true", "false"}


def render_turn(encoder: Encoder, message: Message, tools: Tools | None) -> str:
    """The text of an assistant's message, once it has been answered. Raises `UserError` if it is lost or refused."""
    calls = [call | {"id": f"call{number:05}"} for number, call in enumerate(message.get("tool_calls", ()))]
    answers: Messages = [
        {"role": "tool", "name": call["function"]["name"], "tool_call_id": call["id"], "content": _NEXT}
        for call in calls
    ]
    names = " ".join(tool["function"]["name"] for tool in tools or ())  # DeepSeek's templates leave that to the prompt
    messages = [
        {"role": "user", "content": f"{names} {_QUESTION}"},
        message | {"tool_calls": calls} if calls else message,
        *(answers or [{"role": "user", "content": _NEXT}]),
    ]
    template = Template.of(encoder, Conversation(messages, tools), "the turn")
    text = template.render(add_generation_prompt=True)
    template.check_whole(text)
    return text.partition(_QUESTION)[2].rpartition(_NEXT)[0]


@dataclass(frozen=True)
class CallSyntax:
    encoder: Encoder
    tags: tuple[str, ...]  # that only a call has, in their order
    closing: str | None  # the tag that ends a call
    around_name: tuple[str, str] | None  # patterns, where no tag comes before a call's name
    has_tagged_arguments: bool

    @classmethod
    def of(cls, encoder: Encoder, call: str, name: str, values: list[str], without_calls: str) -> Self:
        """Learn the syntax from an example.

        Args:
            encoder: Has the chat template.
            call: The text of a turn with one call.
            name: The name of the tool that it calls.
            values: The text of the call's two arguments.
            without_calls: The text of turns that have none.
        """
        call = REASONING_TAG.split(call)[-1]
        tags = [tag for tag in _TAG.findall(call) if tag not in without_calls]
        before, _, after = call.partition(name)
        last_value = max(map(call.rfind, values))
        closing = tags[-1] if tags and call.rfind(tags[-1]) > last_value else None
        around_name = None
        if not any(tag in before for tag in tags):
            before = before[max(before.rfind("<"), 0) :]
            # Punctuation alone, as in [add(a=1)], is too common in an answer without what follows the name.
            around_name = _spaced_freely(before), "" if re.search(r"\w", before) else _spaced_freely(after[:1])
        return cls(encoder, tuple(dict.fromkeys(tags)), closing, around_name, len(tags) > len(set(tags)))

    def call_pattern(self, tools: Tools) -> str:
        """Matches from the first sign of a call to its end, whether or not the call is sound."""
        end = rf"{re.escape(self.closing)}|\Z" if self.closing else r"\Z"
        return rf"(?={self._sign(tools).pattern})(?s:.*?)(?:{end})"

    def check(self, written: str, message: Message, tools: Tools) -> None:
        """Raise ValueError unless `message` has every call in the text `written`, and the template can show it."""
        calls = message.get("tool_calls", ())
        sign = self._sign(tools)
        if not calls:
            if sign.search(written):
                raise ValueError("It does not have the syntax of a call.")
            return
        known = {tool["function"]["name"] for tool in tools}
        for name in (call["function"]["name"] for call in calls):
            if name not in known and not _NAME.fullmatch(name):
                raise ValueError(f"{name!r:.80} is no name of a tool.")
        try:
            rendered = render_turn(self.encoder, message, tools)
        except UserError:
            raise ValueError("Make only one call in a turn, with plain arguments and no text beside it.") from None
        tags = any_of(self.tags)
        is_whole = Counter(tags.findall(written)) == Counter(tags.findall(rendered))
        if self.has_tagged_arguments:  # such a parser skips whatever stands between two arguments
            is_whole &= _words(" ".join(re.findall(self.call_pattern(tools), written))) <= _words(rendered) | _CONSTANTS
        if not self.tags:
            is_whole &= len(sign.findall(written)) <= len(sign.findall(rendered))
        if not is_whole or tags.search(message["content"]):
            raise ValueError("Part of it does not have the syntax of a call.")

    def _sign(self, tools: Tools) -> re.Pattern[str]:
        """Matches what only a call has: one of its tags, or a tool's name in its place."""
        if not self.around_name:
            return any_of(self.tags)
        before, after = self.around_name
        names = any_of(tool["function"]["name"] for tool in tools).pattern
        return re.compile(rf"{any_of(self.tags).pattern}|{before}\s*(?:{names})(?!\w){after}")


def _spaced_freely(text: str) -> str:
    return r"\s*".join(map(re.escape, re.findall(r"\w+|\S", text)))


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.lower())) - {""}
