"""The text of each prompt of an episode, in time that does not grow with the conversation.

A chat template can only render a whole conversation. So a long one is rendered as an excerpt, with and without its
new messages, and the difference is appended to the last prompt. The excerpt has the opening, the latest turns, and the
latest turn of each kind, so it shows whether the new messages make the template rewrite earlier ones. If they do, the
conversation is rendered whole. It is also rendered whole for the first excerpts, and whenever it has doubled in
length. A template that then disagrees with its excerpt, such as one that numbers the turns, gets no more excerpts.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.chat.literal import BREAK
from nemo_rl.chat.messages import Conversation, Message, Messages
from nemo_rl.chat.prefix_cache import PrefixCache
from nemo_rl.chat.reasoning import REASONING_TAG
from nemo_rl.chat.reply_parser import map_strings
from nemo_rl.chat.template import MARK, VEIL, Template
from nemo_rl.chat.template_counts import largest_count
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.errors import UserError

ORIGIN = "the conversation"
_NO_TEXT = re.compile(f"[\ud800-\udfff{MARK}{BREAK}{VEIL}]")
_CHECKED_EXCERPTS = 3  # at least so many are compared with the whole text, before one is trusted


@dataclass(frozen=True)
class _Turn:
    """A message of the assistant, and those that follow it."""

    messages: Messages
    kind: frozenset[tuple[object, ...]]


@dataclass(frozen=True)
class _Rendered:
    text: str
    settings: tuple[Any, ...]  # the tools and the template's options
    opening: Messages  # all before the assistant's first message
    turns: list[_Turn]  # those of the excerpt
    added: str = ""  # the end of the text, that the latest messages have added
    checks: int = 0  # how many excerpts have agreed with the whole text
    checked_length: int = 0  # in messages, at the last of them


@dataclass
class Renderer:
    """Renders the prompts of one episode."""

    encoder: Encoder
    stand_in: Callable[[Message], Message]  # what the template is given for a message
    _recent: PrefixCache[_Rendered] = field(default_factory=PrefixCache)
    _may_excerpt: bool = True

    def render(self, conversation: Conversation) -> str:
        """The text with its generation prompt. Raises `UserError` if the template fails on it or loses any of it."""
        messages, settings = conversation.messages, (conversation.tools, conversation.options)
        entry = self._recent.find(messages)
        if entry and entry.value.settings == settings:
            earlier, new = entry.value, self._prepared(messages[len(entry.messages) :])
            if not new:
                return earlier.text
        else:
            earlier, new = _Rendered("", settings, [], []), self._prepared(messages)
        reach = _reach(self.encoder.tokenizer.chat_template, self.encoder.options | conversation.options)
        excerpt = [*earlier.opening, *(message for turn in earlier.turns for message in turn.messages)]
        is_shorter = len(excerpt) + len(new) < len(messages)
        added = self._addition(conversation, earlier, excerpt, new) if is_shorter and self._may_excerpt else None

        checks, checked_length = earlier.checks, earlier.checked_length
        if added is not None and checks >= max(reach, _CHECKED_EXCERPTS) and len(messages) < 2 * checked_length:
            text = earlier.text + added
        else:
            text = self._text(conversation, self._prepared(messages), check=True)
            if added is not None:
                self._may_excerpt = text == earlier.text + added
                checks, checked_length = checks + 1, len(messages)
            added = text[len(earlier.text) :] if earlier.text and text.startswith(earlier.text) else ""
        opening, turns = _extended(earlier, new, reach)
        self._recent.add(messages, _Rendered(text, settings, opening, turns, added, checks, checked_length), entry)
        return text

    def _addition(self, conversation: Conversation, earlier: _Rendered, excerpt: Messages, new: Messages) -> str | None:
        """What the new messages append to the excerpt's text. None if they do more than that."""
        try:
            before = self._text(conversation, excerpt, check=False)
            after = self._text(conversation, [*excerpt, *new], check=True)
        except UserError:  # only the whole conversation shows whose fault that is
            return None
        return after[len(before) :] if before.endswith(earlier.added) and after.startswith(before) else None

    def _prepared(self, messages: Messages) -> Messages:
        return [self.stand_in(scrubbed(message)) for message in messages]

    def _text(self, conversation: Conversation, messages: Messages, check: bool) -> str:
        tools, options = scrubbed(conversation.tools), scrubbed(conversation.options)
        template = Template.of(self.encoder, Conversation(messages, tools, options), ORIGIN)
        text = template.render(add_generation_prompt=True)
        if check:
            template.check_whole(text)
        return text


def scrubbed(value: Any) -> Any:
    """A copy in which U+FFFD stands for what is no character: half a surrogate pair, or one of our own marks."""
    return map_strings(value, lambda text: _NO_TEXT.sub("\ufffd", text))


def _extended(earlier: _Rendered, new: Messages, reach: int) -> tuple[Messages, list[_Turn]]:
    """The opening and the turns of the next excerpt."""
    opening, turns = list(earlier.opening), list(earlier.turns)
    for message in new:
        if message["role"] == "assistant":
            turns.append(_Turn([message], frozenset([_kind(message)])))
        elif turns:
            turns[-1] = _Turn([*turns[-1].messages, message], turns[-1].kind | {_kind(message)})
        else:
            opening.append(message)
    latest_of_kind = {turn.kind: index for index, turn in enumerate(turns)}
    kept = {*latest_of_kind.values(), *range(max(len(turns) - reach, 0), len(turns))}
    return opening, [turns[index] for index in sorted(kept)]


def _kind(message: Message) -> tuple[object, ...]:
    """What templates tell messages apart by."""
    fields = sorted(name for name, value in message.items() if value)
    return message["role"], *fields, bool(REASONING_TAG.search(message["content"]))


def _reach(template: str | dict[str, str], options: dict[str, Any]) -> int:
    """How many of the latest turns an excerpt has. A template that counts turns or messages has that number in it."""
    sources = template.values() if isinstance(template, dict) else [template]
    return 1 + max(1, *map(largest_count, sources), *(value for value in options.values() if isinstance(value, int)))
