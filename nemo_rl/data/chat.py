"""Conversations through any chat template: their tokens, and which of those are the assistant's answers.

The tokens are always those of the whole conversation rendered once. To find the answers in that text, it is
rendered again with marks around the content of their neighbours. An answer begins where the template's
generation prompt would end, and ends with the token that ends its turn.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from nemo_rl.data.messages import Conversation, Messages
from nemo_rl.data.tokenizer import Encoder, common_length
from nemo_rl.errors import UserError, first_line

_MARK = "\ufdd0"  # Unicode reserves it for a program's internal use
_REMEDY = "Change the row, data.system_prompt or policy.tokenizer.chat_template."


def encode_prompt(encoder: Encoder, conversation: Conversation, origin: str) -> list[int]:
    """A last turn by the assistant is left open, for the model to continue."""
    begun = conversation.messages[-1]["role"] == "assistant"
    template = _Template(encoder, conversation, origin)
    return encoder.encode(template.whole(add_generation_prompt=not begun, continue_final_message=begun))


def encode_answers(
    encoder: Encoder, conversation: Conversation, origin: str, last_only: bool = False, everything: bool = False
) -> tuple[list[int], list[bool]]:
    """Ids, and a mask of the answers."""
    template = _Template(encoder, conversation, origin)
    text = template.whole()
    answers = _answers(conversation.messages, origin)[-1 if last_only else 0 :]
    answers = [run for run in answers if any(_own_text(conversation.messages[index]) for index in run)]
    if everything or not answers:
        ids = encoder.encode(text)
        return ids, [everything] * len(ids)
    return encoder.encode_spans(text, list(_Locator(template, text, answers).spans()))


def loses_reasoning(encoder: Encoder, conversation: Conversation, origin: str) -> bool:
    """Whether the template leaves out the reasoning of the last message."""
    last = conversation.messages[-1]
    inline = last["content"].rpartition("</think>")[0].replace("<think>", "")
    reasoning = str(last.get("reasoning_content") or last.get("thinking") or inline).strip()
    return bool(reasoning) and reasoning not in _Template(encoder, conversation, origin).whole()


def _answers(messages: Messages, origin: str) -> list[range]:
    """Runs of the assistant's messages that are to be learned."""
    answers = []
    for by_assistant, members in groupby(range(len(messages)), lambda index: messages[index]["role"] == "assistant"):
        run = list(members)
        weights = {messages[index].get("weight", 1) for index in run}
        if by_assistant and len(weights) > 1:
            raise UserError(f"{origin} has two turns of the assistant in a row, only one to be learned. Join them.")
        if by_assistant and weights == {1}:
            answers.append(range(run[0], run[-1] + 1))
    return answers


def _own_text(message: dict[str, Any]) -> str:
    """The last thing that the assistant wrote in a message, and that no template leaves out."""
    if calls := message.get("tool_calls"):
        return calls[-1]["function"]["name"]
    return message["content"].rpartition("</think>")[2].strip() or message["content"].strip()


class _Template:
    def __init__(self, encoder: Encoder, conversation: Conversation, origin: str) -> None:
        self.encoder, self.origin = encoder, origin
        self.messages, self._tools = conversation.messages, conversation.tools

    def whole(self, **options: bool) -> str:
        calls = [call["function"] for message in self.messages for call in message.get("tool_calls", ())]
        try:
            text = self.render(self.messages, **options)
        except UserError:
            if not calls:
                raise
            self.messages = list(map(_with_arguments_as_text, self.messages))  # as DeepSeek's templates want them
            text = self.render(self.messages, **options)
        names = [str(tool.get("function", tool).get("name", "")) for tool in self._tools or []]
        if lost := [name for name in names if name not in text]:
            raise UserError(f"The chat template leaves out the tool {lost[0]} of {self.origin}. {_REMEDY}")
        # A call's name may also stand in the list of tools, so the calls are counted under marked names.
        marked = [_with_calls(message, lambda f: {"name": f["name"] + _MARK}) for message in self.messages]
        if calls and self.render(marked, **options).count(_MARK) < len(calls):
            raise UserError(f"The chat template leaves out a tool call of {self.origin}. {_REMEDY}")
        return text

    def render(self, messages: Messages, **options: bool) -> str:
        try:
            return self.encoder.tokenizer.apply_chat_template(messages, tools=self._tools, tokenize=False, **options)
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"The chat template fails on {self.origin} ({first_line(error)}). {_REMEDY}") from error


def _with_arguments_as_text(message: dict[str, Any]) -> dict[str, Any]:
    return _with_calls(message, lambda f: {"arguments": json.dumps(f["arguments"], ensure_ascii=False, default=str)})


def _with_calls(message: dict[str, Any], change: Callable[[dict[str, Any]], dict[str, Any]]) -> dict[str, Any]:
    calls = [call | {"function": call["function"] | change(call["function"])} for call in message.get("tool_calls", ())]
    return message | {"tool_calls": calls} if calls else message


@dataclass(frozen=True)
class _Marked:
    """Where a marked message stands in the text."""

    begin: int  # of its content
    mark: int  # its second mark, which is at or before the end of its content


class _Locator:
    def __init__(self, template: _Template, text: str, answers: list[range]) -> None:
        self._template, self._text, self._answers = template, text, answers
        count = len(template.messages)
        # A conversation that the assistant opens has no earlier message to mark.
        neighbours = sorted({max(run.start - 1, 0) for run in answers} | {run.stop for run in answers} - {count})
        # Some templates look at how content begins or ends; then the marks go in its middle.
        for inward in (False, True):
            parts = {index: _cut(template.messages[index]["content"], inward) for index in neighbours}
            self._messages = [
                message | {"content": _MARK.join(parts[index])} if index in parts else message
                for index, message in enumerate(template.messages)
            ]
            pieces = template.render(self._messages).split(_MARK)
            if len(pieces) == 2 * len(neighbours) + 1 and "".join(pieces) == text:
                break
        else:
            raise UserError(
                f"Cannot find the answers of {template.origin}: the chat template leaves out, repeats or rewrites "
                f"a message next to one. {_REMEDY}"
            )
        marks = list(accumulate(map(len, pieces)))
        self._marked = {
            index: _Marked(marks[2 * n] - len(parts[index][0].lstrip()), marks[2 * n + 1])
            for n, index in enumerate(neighbours)
        }
        # What one turn has shown spares a rendering for the others, so that the cost stays linear.
        self._headers: dict[str, str] = {}
        self._closers = [template.encoder.eos] if template.encoder.eos else []
        self._inward = inward

    def spans(self) -> Iterator[tuple[int, int]]:
        for run in self._answers:
            limit = self._marked[run.stop].begin if run.stop in self._marked else len(self._text)
            start = min(self._start(run), limit)
            yield start, self._end(run, start, limit)

    def _start(self, run: range) -> int:
        if run.start == 0:
            return self._marked[0].begin
        mark, role = self._marked[run.start - 1].mark, self._messages[run.start - 1]["role"]
        header = self._headers.get(role)
        if header is None or self._inward or not self._text.startswith(header, mark):
            header = self._after_marks(run.start, add_generation_prompt=True)
            if not self._messages[run.start - 1]["content"][-1].isspace():
                self._headers[role] = header
        agreed = common_length(header, self._text[mark : mark + len(header)])
        # Where the two part inside a tag, such as <think> against <answer>, the whole tag is the answer's.
        unclosed = re.search(r"<[^<>\s]*\Z", header[:agreed]) if agreed < len(header) else None
        return mark + (unclosed.start() if unclosed else agreed)

    def _end(self, run: range, start: int, limit: int) -> int:
        text, last = self._text, self._template.messages[run.stop - 1]
        for closer in self._closers:
            if (at := text.rfind(closer, start, limit)) >= 0 and closer not in last["content"]:
                return at + len(closer)
        # The turn ends where the text parts from a conversation that stops here. Reasoning may be in only one
        # of the two, so they are also compared from the answer's last words on.
        mark = self._marked[max(run.start - 1, 0)].mark
        alone, own = self._after_marks(run.stop), _own_text(last)
        encoder = self._template.encoder
        # An end-of-sequence token may close the conversation, after the token that closes the turn.
        if (shorter := alone.rstrip().removesuffix(encoder.eos or "").rstrip()).endswith(encoder.control_tokens):
            alone = shorter
        end = mark + common_length(alone, text[mark:limit])
        if (at := text.find(own, start, limit)) >= 0 and own in alone:
            end = max(end, at + common_length(alone[alone.rindex(own) :], text[at:limit]))
        turn = text[start:end].rstrip()
        closer = max(filter(turn.endswith, encoder.control_tokens), key=len, default="")
        if not closer:
            return end
        if not last.get("tool_calls"):  # a call may end in a token of its own
            self._closers.append(closer)
        return start + len(turn)

    def _after_marks(self, count: int, **options: bool) -> str:
        return self._template.render(self._messages[:count], **options).rpartition(_MARK)[2]


def _cut(content: str, inward: bool) -> tuple[str, str, str]:
    """The three parts that two marks divide content into. Space stays outside, where a template can trim it."""
    begin = len(content) - len(content.lstrip())
    end = max(begin, len(content.rstrip()))
    if inward:
        begin = end = (begin + end + 1) // 2
    return content[:begin], content[begin:end], content[end:]
