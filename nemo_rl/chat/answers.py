"""Finding the assistant's answers in a rendered conversation.

The conversation is rendered again with marks around the content of the answers' neighbours. An answer begins where
the template's generation prompt would end, and ends with the token that ends its turn.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from nemo_rl.chat.messages import Messages
from nemo_rl.chat.template import MARK, Template, visible_text
from nemo_rl.chat.turn_ends import common_length
from nemo_rl.errors import UserError

_MARKED = re.compile(f"{MARK}(\\d+){MARK}")

type CharSpan = tuple[int, int]


@dataclass(frozen=True)
class _Range:
    """The character positions of a marked message in the rendered text."""

    begin: int  # of its content
    mark: int  # its second mark, which is at or before the end of its content
    end: int


class AnswerLocator:
    def __init__(self, template: Template, text: str, answers: Collection[range]) -> None:
        """Each of `answers` is a run of the assistant's messages."""
        self._template, self._text, messages = template, text, template.messages
        # A conversation that the assistant opens has no earlier message to mark.
        neighbours = {max(run.start - 1, 0) for run in answers} | {run.stop for run in answers} - {len(messages)}
        self._messages, self._places = self._marked(neighbours)
        beside_calls = [n for n, message in enumerate(messages) if "tool_calls" in message and visible_text(message)]
        self._beside_calls = self._marked(beside_calls, required=False)[1] if beside_calls else {}
        # What one turn has shown spares a rendering for the others, so that the cost stays linear.
        self._headers: dict[str, str] = {}
        self._reuses_headers = not any(self._displaced(run) for run in answers)

    def answer(self, run: range) -> Iterator[CharSpan]:
        text, limit = self._text, self._limit(run)
        start = min(self._start(run), limit)
        for index in run:
            if (end := self._end_token(start, limit)) is None:
                if index == run.start:
                    yield start, self._end_of_text(run, start, limit)
                break
            yield start, end.end()
            if index + 1 in run:  # the header of the assistant's next message is not the assistant's
                header = self._prompt_after(index + 1, run).rpartition(end[0])[2]
                start = end.end() + common_length(header, text[end.end() : end.end() + len(header)])
        for place in self._displaced(run):
            closed = self._template.encoder.stop_pattern.match(text, place.end)
            yield place.begin, closed.end() if closed else place.end

    def contents(self, indices: Collection[int]) -> dict[int, CharSpan]:
        return {index: (place.begin, place.end) for index, place in self._marked(indices)[1].items()}

    def _displaced(self, run: range) -> list[_Range]:
        """Find the answer's text that is rendered after its turn. Gemma 4 puts a call's text after the result."""
        return [place for n in run if (place := self._beside_calls.get(n)) and place.begin >= self._limit(run)]

    def _limit(self, run: range) -> int:
        return self._places[run.stop].begin if run.stop in self._places else len(self._text)

    def _marked(self, indices: Collection[int], required: bool = True) -> tuple[Messages, dict[int, _Range]]:
        """Mark the messages at `indices`, and find them in the text. Unless `required`, some may be missing."""
        messages = self._template.messages
        # Some templates look at how content begins or ends; then the marks go in its middle.
        for inward in (False, True):
            parts = {n: _cut(messages[n]["content"], visible_text(messages[n]), inward) for n in indices}
            marked = [m | {"content": _mark(n).join(parts[n])} if n in parts else m for n, m in enumerate(messages)]
            pieces, position = _MARKED.split(self._template.render(marked)), 0
            found: dict[int, list[int]] = {}
            for piece, index in zip(pieces[::2], pieces[1::2], strict=False):
                found.setdefault(int(index), []).append(position := position + len(piece))
            whole = all(len(own) == 2 for own in found.values()) and (len(found) == len(parts) or not required)
            if whole and self._text.startswith("".join(pieces[::2])):
                sizes = {n: len(visible_text(messages[n])) * inward for n in found}
                return marked, {n: _Range(a - (sizes[n] + 1) // 2, b, b + sizes[n] // 2) for n, (a, b) in found.items()}
        raise UserError(
            f"Cannot find the answers of {self._template.origin}: the chat template leaves out, repeats or rewrites "
            f"a message next to one. {self._template.remedy}"
        )

    def _start(self, run: range) -> int:
        if run.start == 0:
            return self._places[0].begin - len(self._messages[0]["content"].partition(MARK)[0].lstrip())
        place, before = self._places[run.start - 1], self._messages[run.start - 1]
        header = self._headers.get(before["role"])
        if header is None or not self._text.startswith(header, place.mark):
            header = self._prompt_after(run.start, run)
            if self._reuses_headers and before["content"].endswith(MARK):
                self._headers[before["role"]] = header
        agreed = common_length(header, self._text[place.mark : place.mark + len(header)])
        # Where the two part inside a tag, such as <think> against <answer>, the whole tag is the answer's.
        unclosed = re.search(r"<[^<>\s]*\Z", header[:agreed]) if agreed < len(header) else None
        return place.mark + (unclosed.start() if unclosed else agreed)

    def _end_token(self, start: int, limit: int) -> re.Match[str] | None:
        encoder = self._template.encoder
        inner = encoder.inner_pattern.finditer(self._text, start, limit)
        return encoder.stop_pattern.search(self._text, start, limit) or next(reversed(list(inner)), None)

    def _end_of_text(self, run: range, start: int, limit: int) -> int:
        """End a turn that has no end token where the text diverges from that of a conversation cut off after it.

        Reasoning may be in only one of the two, so they are also compared from the answer's last words on.
        """
        text, own = self._text, visible_text(self._template.messages[run.stop - 1])
        mark, alone = self._places[max(run.start - 1, 0)].mark, self._rendered_after(run.stop, run)
        end = mark + common_length(alone, text[mark:limit])
        if own and (at := text.find(own, start, limit)) >= 0 and own in alone:
            end = max(end, at + common_length(alone[alone.rindex(own) :], text[at:limit]))
        return end

    def _prompt_after(self, count: int, run: range) -> str:
        return self._rendered_after(count, run, add_generation_prompt=True)

    def _rendered_after(self, count: int, run: range, **options: bool) -> str:
        """Render the first `count` messages, and return the text after the message that precedes `run`."""
        return self._template.render(self._messages[:count], **options).rpartition(_mark(max(run.start - 1, 0)))[2]


def _mark(index: int) -> str:
    return f"{MARK}{index}{MARK}"


def _cut(content: str, visible: str, inward: bool) -> tuple[str, str, str]:
    """Split content in three, where its two marks go. Whitespace stays outside, where a template can trim it."""
    end = len(content.rstrip())
    begin = end - len(visible)
    if inward:
        begin = end = (begin + end + 1) // 2
    return content[:begin], content[begin:end], content[end:]
