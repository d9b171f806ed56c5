"""Rendering each prompt of a multi-turn episode, in time that does not grow with the conversation.

A chat template can only render a whole conversation. So a long conversation is shortened to an *excerpt*, which is
rendered with and without the new messages, and the difference is appended to the previous prompt. The excerpt has the
opening messages, the latest turns, and the latest turn of each kind (see `_message_kind`). So the excerpt shows whether
the new messages make the template rewrite earlier ones, in which case the conversation is rendered whole.

As a check, the conversation is also rendered whole for the first few excerpts, and whenever it has doubled in length.
If the two results differ, as they do for a template that numbers the turns, the episode stops using excerpts.
A turn that adds an image is always rendered whole.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from jinja2 import nodes

from nemo_rl.chat.images import IMAGE_MARK, images_of, is_message_with_images
from nemo_rl.chat.messages import Conversation, Message, Messages
from nemo_rl.chat.reasoning import REASONING_TAG
from nemo_rl.chat.template import MARK, WORD_BREAK, Template
from nemo_rl.chat.tokenizer import TOKEN_BREAK, Encoder
from nemo_rl.chat.values import map_strings
from nemo_rl.compat.transformers_chat import parse_chat_template
from nemo_rl.errors import UserError

ORIGIN = "the conversation"  # what error messages call an episode's messages
MAX_CONVERSATIONS = 16  # how many conversations a `PrefixCache` remembers

_INVALID_CHARACTER = re.compile(f"[\ud800-\udfff{MARK}{TOKEN_BREAK}{WORD_BREAK}{IMAGE_MARK}]")
_MIN_CHECKS = 3  # at least this many excerpts are compared with the whole text, before any is used unchecked


def sanitize_text(value: Any) -> Any:
    """Copy a JSON-like value, with U+FFFD in place of each half of a surrogate pair and each of our internal marks.

    A message that has images, or a list of messages, keeps the marks of those images.
    """
    if isinstance(value, list):
        return list(map(sanitize_text, value))
    sanitized = map_strings(value, lambda text: _INVALID_CHARACTER.sub("\ufffd", text))
    if is_message_with_images(value):
        sanitized["content"] = IMAGE_MARK.join(sanitize_text(value["content"].split(IMAGE_MARK)))
    return sanitized


@dataclass(eq=False)
class CacheEntry[T]:
    """A conversation in a `PrefixCache`, with the value that was stored for it."""

    messages: Messages
    value: T
    parent: "CacheEntry[T] | None"  # the conversation that this one extends


@dataclass
class PrefixCache[T]:
    """Keeps a value for each of an episode's recent conversations, so that a turn need handle only its new messages.

    One entry is not enough: an agent may keep several conversations going, and may extend one of them in two ways.
    """

    _entries: list[CacheEntry[T]] = field(default_factory=list)  # the newest is last

    def find(self, messages: Messages) -> CacheEntry[T] | None:
        """Find the longest stored conversation that `messages` begin with."""
        longest_first = sorted(self._entries, key=lambda entry: -len(entry.messages))
        return next((entry for entry in longest_first if messages[: len(entry.messages)] == entry.messages), None)

    def add(self, messages: Messages, value: T, parent: CacheEntry[T] | None) -> None:
        """Store a conversation. `parent` is the entry that `find` returned for it.

        The parent stays in the cache, and the parent's parent is dropped.
        """
        known = parent.messages if parent else []
        if parent and len(known) == len(messages):
            parent.value = value
            return
        if parent:
            self._entries = [entry for entry in self._entries if entry is not parent.parent]
            parent.parent = None
        # Reusing the parent's message objects means that each message is held only once.
        self._entries.append(CacheEntry([*known, *messages[len(known) :]], value, parent))
        for evicted in self._entries[:-MAX_CONVERSATIONS]:
            evicted.parent = None
        del self._entries[:-MAX_CONVERSATIONS]


@dataclass(frozen=True)
class _Turn:
    """A message of the assistant, and the messages of other roles that follow it."""

    messages: Messages
    kind: frozenset[tuple[object, ...]]  # the `_message_kind` of each of them


@dataclass(frozen=True)
class _Excerpt:
    """A shortened conversation."""

    opening: Messages = field(default_factory=list)  # the messages before the assistant's first one
    turns: list[_Turn] = field(default_factory=list)

    def messages(self) -> Messages:
        messages = list(self.opening)
        for turn in self.turns:
            messages += turn.messages
        return messages

    def extended(self, new_messages: Messages, recent_turns: int) -> "_Excerpt":
        """Append messages, and keep only the last `recent_turns` turns and the latest turn of each kind."""
        opening = list(self.opening)
        turns = list(self.turns)
        for message in new_messages:
            if message["role"] == "assistant":
                turns.append(_Turn([message], frozenset([_message_kind(message)])))
            elif turns:
                turns[-1] = _Turn([*turns[-1].messages, message], turns[-1].kind | {_message_kind(message)})
            else:
                opening.append(message)
        latest_of_kind = {turn.kind: index for index, turn in enumerate(turns)}
        kept = {*latest_of_kind.values(), *range(max(len(turns) - recent_turns, 0), len(turns))}
        return _Excerpt(opening, [turns[index] for index in sorted(kept)])


def _message_kind(message: Message) -> tuple[object, ...]:
    """Summarise what templates tell messages apart by: the role, the filled fields, and any tags of reasoning."""
    fields = sorted(name for name, value in message.items() if value)
    return message["role"], *fields, bool(REASONING_TAG.search(message["content"]))


@dataclass(frozen=True)
class _Rendered:
    """A prompt's text, with what is needed to render the next one."""

    text: str
    settings: tuple[Any, ...]  # the tools and the template's options
    excerpt: _Excerpt
    last_addition: str = ""  # the end of the text, which the latest messages added
    checks: int = 0  # how many excerpts have been compared with the whole text
    length_at_last_check: int = 0  # in messages


@dataclass
class EpisodeRenderer:
    """Renders the prompts of one episode."""

    encoder: Encoder
    stand_in: Callable[[Message], Message]  # returns what the template renders in place of a message
    _recent: PrefixCache[_Rendered] = field(default_factory=PrefixCache)
    _trusts_excerpts: bool = True

    def render(self, conversation: Conversation) -> str:
        """Render a conversation with its generation prompt.

        Raises `UserError` if the template fails on it or loses a part of it.
        """
        messages = conversation.messages
        settings = (conversation.tools, conversation.options)
        entry = self._recent.find(messages)
        if entry and entry.value.settings == settings:
            previous = entry.value
            new_messages = self._prepare(messages[len(entry.messages) :])
            if not new_messages:
                return previous.text
        else:
            previous = _Rendered("", settings, _Excerpt())
            new_messages = self._prepare(messages)

        recent_turns = _turns_to_keep(self.encoder.tokenizer.chat_template, self.encoder.options | conversation.options)
        addition = self._addition_from_excerpt(conversation, previous, new_messages)

        checks = previous.checks
        length_at_last_check = previous.length_at_last_check
        needs_check = checks < max(recent_turns, _MIN_CHECKS) or len(messages) >= 2 * length_at_last_check
        if addition is not None and not needs_check:
            text = previous.text + addition
        else:
            text = self._render_messages(conversation, self._prepare(messages), check=True)
            if addition is not None:
                self._trusts_excerpts = text == previous.text + addition
                checks += 1
                length_at_last_check = len(messages)
            extends_previous = previous.text and text.startswith(previous.text)
            addition = text[len(previous.text) :] if extends_previous else ""

        rendered = _Rendered(
            text=text,
            settings=settings,
            excerpt=previous.excerpt.extended(new_messages, recent_turns),
            last_addition=addition,
            checks=checks,
            length_at_last_check=length_at_last_check,
        )
        self._recent.add(messages, rendered, entry)
        return text

    def _addition_from_excerpt(
        self, conversation: Conversation, previous: _Rendered, new_messages: Messages
    ) -> str | None:
        """Return the text that the new messages append to the excerpt. None if the excerpt is of no use."""
        excerpt = previous.excerpt.messages()
        is_shorter = len(excerpt) + len(new_messages) < len(conversation.messages)
        # A template may number the images, and the first image may bring another template.
        if not is_shorter or not self._trusts_excerpts or images_of(new_messages):
            return None
        try:
            before = self._render_messages(conversation, excerpt, check=False)
            after = self._render_messages(conversation, [*excerpt, *new_messages], check=True)
        except UserError:  # the shortening may be at fault, so let the caller render the whole conversation
            return None
        only_appends = before.endswith(previous.last_addition) and after.startswith(before)
        return after[len(before) :] if only_appends else None

    def _prepare(self, messages: Messages) -> Messages:
        return [self.stand_in(sanitize_text(message)) for message in messages]

    def _render_messages(self, conversation: Conversation, messages: Messages, check: bool) -> str:
        """Render `messages` with the conversation's tools and options. With `check`, raise if a part is left out."""
        tools = sanitize_text(conversation.tools)
        options = sanitize_text(conversation.options)
        template = Template.of(self.encoder, Conversation(messages, tools, options), ORIGIN)
        text = template.render(add_generation_prompt=True)
        if check:
            template.check_whole(text)
        return text


def _turns_to_keep(template: str | dict[str, str], options: dict[str, Any]) -> int:
    """Choose how many of the latest turns an excerpt has.

    A template that treats the last N turns or messages differently has N in its code or in its options.
    """
    sources = template.values() if isinstance(template, dict) else [template]
    in_options = [value for value in options.values() if isinstance(value, int)]
    return 1 + max(1, *map(_largest_count, sources), *in_options)


@cache
def _largest_count(source: str) -> int:
    """Find the largest number that a template compares with a position or a count, or uses as an index of messages.

    It is 30 for `loop.revindex < 30`. Other numbers, such as a budget for reasoning, are ignored.
    """
    tree = parse_chat_template(source)
    assignments = list(tree.find_all(nodes.Assign))

    # The variables that may hold a position or a count. A namespace that a loop assigns to may be a counter.
    counters = {"messages", "loop"}
    for loop in tree.find_all(nodes.For):
        counters |= {reference.name for reference in loop.find_all(nodes.NSRef)}
    for _ in assignments:  # this many rounds are enough to follow any chain of assignments
        derived: set[str] = set()
        for assignment in assignments:
            if _variables_in(assignment.node) & counters:
                derived |= _variables_in(assignment.target)
        if derived <= counters:
            break
        counters |= derived

    # The number is in an expression that uses a counter, or in the definition of another variable of that expression.
    expressions = tree.find_all((nodes.Compare, nodes.Getitem, nodes.Test))
    uses = [expression for expression in expressions if _variables_in(expression) & counters]
    used_variables = set[str]().union(*map(_variables_in, uses))
    definitions = [assignment for assignment in assignments if _variables_in(assignment.target) & used_variables]
    numbers = []
    for node in (*uses, *definitions):
        numbers += [constant.value for constant in node.find_all(nodes.Const) if isinstance(constant.value, int)]
    return max(numbers, default=0)


def _variables_in(node: nodes.Node) -> set[str]:
    return {part.name for part in (node, *node.find_all(nodes.Node)) if isinstance(part, nodes.Name | nodes.NSRef)}
