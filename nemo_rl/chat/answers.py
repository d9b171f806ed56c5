"""Finding the characters of the assistant's answers in a rendered conversation. SFT and DPO put their loss on them.

The conversation is rendered again with marks (`MARK`, a reserved character) around the content of the messages next
to each answer. An answer begins where the template's generation prompt would end, and ends with the token that ends
its turn.

An answer is given as a range of message indices, since the assistant may send several messages in a row.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from nemo_rl.chat.images import IMAGE_MARK
from nemo_rl.chat.messages import Message, Messages
from nemo_rl.chat.template import AROUND_IMAGES, MARK, Template, visible_text
from nemo_rl.chat.turn_ends import common_prefix_length

type CharSpan = tuple[int, int]  # a start and an end in the rendered text

_NUMBERED_MARK = re.compile(f"{MARK}(\\d+){MARK}")
_UNFINISHED_TAG = re.compile(r"<[^<>\s]*\Z")


@dataclass(frozen=True)
class _Location:
    """Where the content of a marked message is in the rendered text."""

    begin: int
    last_mark: int  # at `end`, or before it if both marks were put in the middle of the content
    end: int


class AnswerLocator:
    """Locates answers in the text of one conversation.

    Args:
        template: The chat template, bound to the conversation.
        text: The rendered conversation.
        answers: The answers that `answer_spans` will be asked for.

    Raises:
        TemplateError: The template leaves out, repeats or rewrites a message next to an answer.
    """

    def __init__(self, template: Template, text: str, answers: Collection[range]) -> None:
        self._template = template
        self._text = text
        messages = template.messages

        neighbours = {_message_before(answer) for answer in answers}
        neighbours |= {answer.stop for answer in answers if answer.stop < len(messages)}
        self._marked_messages, self._neighbours = self._locate(neighbours)

        with_text_and_calls = [
            index for index, message in enumerate(messages) if "tool_calls" in message and visible_text(message)
        ]
        self._texts_beside_calls: dict[int, _Location] = {}
        if with_text_and_calls:
            _, self._texts_beside_calls = self._locate(with_text_and_calls, require_all=False)

        # A header is the text between a message and the answer after it. A header that was rendered for one answer
        # is tried for the other answers. This saves a rendering per answer, so that the cost stays linear.
        self._header_after_role: dict[str, str] = {}
        self._can_reuse_headers = not any(self._displaced_texts(answer) for answer in answers)

    def answer_spans(self, answer: range) -> Iterator[CharSpan]:
        """Yield the spans of text that the assistant writes in this answer, each with its end token if it has one."""
        text = self._text
        limit = self._start_of_next_message(answer)
        start = min(self._start_of_answer(answer), limit)
        for index in answer:
            end_token = self._find_end_token(start, limit)
            if end_token is None:
                if index == answer.start:
                    yield start, self._end_without_token(answer, start, limit)
                break
            end = end_token.end()
            yield start, end
            if index + 1 in answer:  # skip the header of the next message, which the assistant does not write
                prompt = self._render_tail(index + 1, answer, add_generation_prompt=True)
                header = prompt.rpartition(end_token[0])[2]
                start = end + common_prefix_length(header, text[end : end + len(header)])
        for location in self._displaced_texts(answer):
            stop_token = self._template.encoder.stop_pattern.match(text, location.end)
            yield location.begin, stop_token.end() if stop_token else location.end

    def content_spans(self, indices: Collection[int]) -> dict[int, CharSpan]:
        """Return the span of the content of each of these messages, by its index."""
        _, locations = self._locate(indices)
        return {index: (location.begin, location.end) for index, location in locations.items()}

    def _displaced_texts(self, answer: range) -> list[_Location]:
        """Find the answer's text that is rendered after its turn. Gemma 4 puts a call's text after the result."""
        limit = self._start_of_next_message(answer)
        locations = [self._texts_beside_calls[index] for index in answer if index in self._texts_beside_calls]
        return [location for location in locations if location.begin >= limit]

    def _start_of_next_message(self, answer: range) -> int:
        if answer.stop in self._neighbours:
            return self._neighbours[answer.stop].begin
        return len(self._text)

    def _locate(self, indices: Collection[int], require_all: bool = True) -> tuple[Messages, dict[int, _Location]]:
        """Mark the messages at `indices`. Return all messages with those marks, and where the marked ones are."""
        messages = self._template.messages
        # Some templates look at how content begins or ends. For those, both marks go in its middle.
        for in_middle in (False, True):
            marked = list(messages)
            for index in indices:
                marked[index] = _with_marks(messages[index], index, in_middle)
            unmarked_text, positions = _remove_marks(self._template.render(marked))

            each_once = all(len(found) == _count_marks(marked[index]) for index, found in positions.items())
            enough_found = len(positions) == len(indices) or not require_all
            if each_once and enough_found and self._text.startswith(unmarked_text):
                locations = {}
                for index, (first, *_, last) in positions.items():
                    is_text_in_middle = in_middle and not messages[index].get("images")
                    outside_marks = len(visible_text(messages[index])) if is_text_in_middle else 0
                    locations[index] = _Location(
                        begin=first - (outside_marks + 1) // 2, last_mark=last, end=last + outside_marks // 2
                    )
                return marked, locations
        raise self._template.error(
            f"Cannot find the answers of {self._template.origin}: the chat template leaves out, repeats or rewrites "
            "a message next to one."
        )

    def _start_of_answer(self, answer: range) -> int:
        """Return the position in the text at which the assistant starts to write this answer, after its header."""
        if answer.start == 0:  # the answer itself is marked, after any reasoning
            before_mark = self._marked_messages[0]["content"].partition(MARK)[0]
            return self._neighbours[0].begin - len(before_mark.lstrip())

        previous = self._marked_messages[answer.start - 1]
        header_start = self._neighbours[answer.start - 1].last_mark
        header = self._header_after_role.get(previous["role"])
        if header is None or not self._text.startswith(header, header_start):
            header = self._render_tail(answer.start, answer, add_generation_prompt=True)
            if self._can_reuse_headers and previous["content"].endswith(MARK):
                self._header_after_role[previous["role"]] = header

        matching = common_prefix_length(header, self._text[header_start : header_start + len(header)])
        if matching < len(header):
            # If the two diverge inside a tag, such as <think> against <answer>, the whole tag is the answer's.
            tag = _UNFINISHED_TAG.search(header[:matching])
            if tag:
                return header_start + tag.start()
        return header_start + matching

    def _find_end_token(self, start: int, limit: int) -> re.Match[str] | None:
        """Find the first token that stops a turn, or else the last that closes a part of one."""
        encoder = self._template.encoder
        stop_token = encoder.stop_pattern.search(self._text, start, limit)
        if stop_token:
            return stop_token
        inner_ends = list(encoder.inner_end_pattern.finditer(self._text, start, limit))
        return inner_ends[-1] if inner_ends else None

    def _end_without_token(self, answer: range, start: int, limit: int) -> int:
        """Find the end of a turn that has no end token.

        The turn ends where the text diverges from the rendering of the conversation cut off after this answer.
        """
        text = self._text
        tail_start = self._neighbours[_message_before(answer)].last_mark
        tail = self._render_tail(answer.stop, answer)
        end = tail_start + common_prefix_length(tail, text[tail_start:limit])

        # Reasoning may be in only one of the two renderings, so also compare them from the answer's visible text on.
        visible = visible_text(self._template.messages[answer.stop - 1])
        position = text.find(visible, start, limit)
        if visible and position >= 0 and visible in tail:
            end = max(end, position + common_prefix_length(tail[tail.rindex(visible) :], text[position:limit]))
        return end

    def _render_tail(self, count: int, answer: range, **options: bool) -> str:
        """Render the first `count` messages, and return the text after the message that precedes `answer`."""
        text = self._template.render(self._marked_messages[:count], **options)
        return text.rpartition(_numbered_mark(_message_before(answer)))[2]


def _message_before(answer: range) -> int:
    """Return the index of the message before an answer, or 0 if the answer opens the conversation."""
    return max(answer.start - 1, 0)


def _numbered_mark(index: int) -> str:
    return f"{MARK}{index}{MARK}"


def _with_marks(message: Message, index: int, in_middle: bool) -> Message:
    """Put two marks around, or in the middle of, a message's visible text.

    Whitespace stays outside the marks, where a template can trim it.
    """
    if message.get("images"):
        # Each image and each text between them gets its own marks. A mark beside an image would be a further part of
        # the content, and a template may reorder the parts.
        pieces: Messages = [message | {"content": text, "images": []} for text in message["content"].split(IMAGE_MARK)]
        texts = [
            (_with_marks(piece, index, in_middle) if visible_text(piece) else piece)["content"] for piece in pieces
        ]
        return message | {"content": IMAGE_MARK.join(texts), AROUND_IMAGES: _numbered_mark(index)}
    content = message["content"]
    end = len(content.rstrip())
    begin = end - len(visible_text(message))
    if in_middle:
        begin = end = (begin + end + 1) // 2
    mark = _numbered_mark(index)
    return message | {"content": content[:begin] + mark + content[begin:end] + mark + content[end:]}


def _count_marks(marked: Message) -> int:
    return len(_NUMBERED_MARK.findall(marked["content"])) + 2 * len(marked.get("images", ()))


def _remove_marks(marked_text: str) -> tuple[str, dict[int, list[int]]]:
    """Return the text without its marks, and for each message index the positions of its marks in that text."""
    pieces = _NUMBERED_MARK.split(marked_text)  # text and message indices, alternating
    texts = pieces[::2]
    positions: dict[int, list[int]] = {}
    position = 0
    for text, index in zip(texts, pieces[1::2], strict=False):
        position += len(text)
        positions.setdefault(int(index), []).append(position)
    return "".join(texts), positions
