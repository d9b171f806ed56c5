"""Finding the tokens that end an assistant's turn, by rendering small conversations with the chat template.

SFT's targets, the stopping of rollouts and an export's end-of-sequence ids all come from here.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from nemo_rl.chat.messages import REASONING_FIELDS as REASONING_FIELDS
from nemo_rl.chat.messages import Message, Messages, Tools

# The contents of the probing messages. No template has these words, so they can be found in what it renders.
_QUESTION = "zqQuestion"
_ANSWER = "zqAnswer"
_NEXT = "zqNext"
_THOUGHT = "zqThought"

_USER_MESSAGE = {"role": "user", "content": _QUESTION}
_ASSISTANT_MESSAGE = {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}]
_CALL_ID = "call00000"  # Mistral's templates insist on nine characters


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Make a pattern that matches any of `tokens`, preferring the longest as a tokenizer does.

    With no tokens, the pattern never matches.
    """
    longest_first = sorted(tokens, key=lambda token: (-len(token), token))
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def common_prefix_length(left: Sequence[object], right: Sequence[object]) -> int:
    """Count the leading elements that two sequences share."""
    for index, (in_left, in_right) in enumerate(zip(left, right, strict=False)):
        if in_left != in_right:
            return index
    return min(len(left), len(right))


@dataclass(frozen=True)
class TurnEnds:
    """The tokenizer's added tokens that end a turn, as text. A template that separates turns by plain text has none."""

    # After any of these, it is no longer the assistant's turn.
    stops: tuple[str, ...] = ()
    # These tokens close an earlier answer, but also a part of an answer, so they must not stop sampling. An example is
    # gpt-oss's <|end|>.
    inner: tuple[str, ...] = ()
    # In some templates only the next role's token ends a turn. A conversation's last answer, or last tool call,
    # then lacks its end, and this text must be appended.
    missing_after_text: str = ""
    missing_after_call: str = ""
    # Every token that ends a turn, and the token that opens the next turn.
    delimiters: tuple[str, ...] = ()
    # The other tokens that stand between two messages, such as those of roles.
    headers: tuple[str, ...] = ()

    @classmethod
    def of(cls, tokenizer: Any, options: Mapping[str, Any]) -> Self:
        """Probe the tokenizer's chat template, which is given `options` as keyword arguments."""
        probe = _Probe(tokenizer, options)

        # What follows an answer when it is the last message, and when the user speaks again.
        three_turns = probe.render([_USER_MESSAGE, _ASSISTANT_MESSAGE, {"role": "user", "content": _NEXT}])
        after_last_answer = _between(probe.render([_USER_MESSAGE, _ASSISTANT_MESSAGE]), _ANSWER)
        after_earlier_answer = _between(three_turns, _ANSWER, _NEXT)
        tokens_at_end = probe.added_tokens_in(after_last_answer)
        tokens_before_next = probe.added_tokens_in(after_earlier_answer)
        ends_by_next_role = not tokens_at_end and bool(tokens_before_next)
        ends = probe.closing_token(tokens_at_end, tokens_before_next) or [*tokens_at_end[:1], *tokens_before_next[:1]]

        # A token that also stands between the reasoning and the answer does not end the turn.
        with_reasoning = probe.render([_USER_MESSAGE, _ASSISTANT_MESSAGE | dict.fromkeys(REASONING_FIELDS, _THOUGHT)])
        inner = [end for end in ends[1:] if end in _between(with_reasoning, _THOUGHT, _ANSWER)]
        stops = [end for end in ends if end not in inner]

        # A turn with a tool call may end with another token.
        after_last_call, after_earlier_call = probe.text_after_call()
        tokens_after_call = probe.added_tokens_in(after_last_call)
        tokens_before_result = probe.added_tokens_in(after_earlier_call)
        call_ends: list[str] = []
        if stops and set(stops).isdisjoint(tokens_before_result):
            if ends_by_next_role:
                call_ends = tokens_before_result[len(tokens_after_call) :][:1]
            else:
                call_ends = probe.closing_token(tokens_after_call, tokens_before_result)

        missing_after_text = missing_after_call = ""
        next_turn_opener: list[str] = []
        if ends_by_next_role:
            missing_after_text = _missing_text(after_last_answer, after_earlier_answer, ends[0])
            if call_ends:
                missing_after_call = _missing_text(after_last_call, after_earlier_call, call_ends[0])
        elif ends:
            next_turn_opener = probe.added_tokens_in(after_earlier_answer.partition(ends[-1])[2])[:1]

        between_messages = [*probe.added_tokens_in(_between(three_turns, _QUESTION, _ANSWER)), *tokens_before_next]
        return cls(
            stops=(*stops, *call_ends),
            inner=tuple(inner),
            missing_after_text=missing_after_text,
            missing_after_call=missing_after_call,
            delimiters=(*ends, *call_ends, *next_turn_opener),
            # Reasoning tags are left out, as a user may write them to ask for reasoning.
            headers=tuple(token for token in between_messages if "think" not in token),
        )


def end_ids(ends: TurnEnds, tokenizer: Any, settings: Mapping[str, Any]) -> list[int]:
    """List the ids that end a turn according to the model's generation `settings`, its tokenizer or its template."""
    configured = settings.get("eos_token_id")
    candidates = [
        *(configured if isinstance(configured, list) else [configured]),
        tokenizer.eos_token_id,
        *tokenizer.convert_tokens_to_ids(list(ends.stops)),
    ]
    return [token_id for token_id in dict.fromkeys(candidates) if token_id is not None]


def render_or_nothing(tokenizer: Any, messages: Messages, tools: Tools | None, options: Mapping[str, Any]) -> str:
    """Render probing messages, after a system message if the template insists on one. Empty if it fails."""
    for system in ([], [{"role": "system", "content": "zqSystem"}]):
        try:
            return tokenizer.apply_chat_template(system + messages, tools, tokenize=False, **options)
        except Exception:  # a template is a program, and can raise anything
            continue
    return ""


def takes_only_parts(tokenizer: Any, options: Mapping[str, Any]) -> bool:
    """Whether the template loses content that is text, but renders a list of parts, as LLaVA's does."""

    def has_both(messages: Messages) -> bool:
        text = render_or_nothing(tokenizer, messages, None, options)
        return _QUESTION in text and _ANSWER in text

    messages = [_USER_MESSAGE, _ASSISTANT_MESSAGE]
    return not has_both(messages) and has_both(list(map(with_text_as_part, messages)))


def with_text_as_part(message: Message) -> Message:
    """Copy a message, with its content as a list of parts if it is text."""
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def conversation_with_result(result: Message, arguments: object = None) -> tuple[Messages, Tools]:
    """Make a question, a tool call and the given `result` of it, with the tools that they need."""
    call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments or {"x": "x"}}}
    answer = {"role": "assistant", "content": "", "tool_calls": [call]}
    return [_USER_MESSAGE, answer, result | {"name": "f", "tool_call_id": _CALL_ID}], _TOOLS


class _Probe:
    """Renders test conversations with a tokenizer's chat template."""

    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._only_parts = takes_only_parts(tokenizer, options)
        self._added_token = any_of(token for token in tokenizer.get_added_vocab() if token.strip())
        before_question = self.render([_USER_MESSAGE, _ASSISTANT_MESSAGE]).partition(_QUESTION)[0]
        opening_tokens = self.added_tokens_in(before_question)
        self._turn_opener = next((token for token in opening_tokens if token != tokenizer.bos_token), None)

    def added_tokens_in(self, text: str) -> list[str]:
        return self._added_token.findall(text)

    def render(self, messages: Messages, tools: Tools | None = None) -> str:
        if self._only_parts:
            messages = list(map(with_text_as_part, messages))
        return render_or_nothing(self._tokenizer, messages, tools, self._options)

    def closing_token(self, tokens_at_end: list[str], tokens_before_next: list[str]) -> list[str]:
        """Choose the token that ends a turn, and return a list of that token or an empty list.

        The candidates are the tokens that follow the turn both at the end of a conversation (`tokens_at_end`) and
        before a further message (`tokens_before_next`).
        """
        shared = tokens_at_end[: common_prefix_length(tokens_at_end, tokens_before_next)]
        if self._turn_opener in shared[1:]:  # the template opens a further turn unasked
            shared = shared[: shared.index(self._turn_opener, 1)]
        return [self._tokenizer.eos_token] if self._tokenizer.eos_token in shared else shared[-1:]

    def text_after_call(self) -> tuple[str, str]:
        """Return what follows a call's arguments at the end of a conversation, and before the call's result."""
        for arguments in ({"x": _ANSWER}, f'{{"x": "{_ANSWER}"}}'):  # some templates want them as JSON text
            messages, tools = conversation_with_result({"role": "tool", "content": _NEXT}, arguments)
            before_result = _between(self.render(messages, tools), _ANSWER, _NEXT)
            if before_result:
                return _between(self.render(messages[:-1], tools), _ANSWER), before_result
        return "", ""


def _between(text: str, first: str, second: str | None = None) -> str:
    """Return the text after `first` and before any `second`. Empty if either is missing."""
    rest = text.partition(first)[2]
    return rest if second is None else rest[: max(0, rest.find(second))]


def _missing_text(after_last: str, after_earlier: str, end_token: str) -> str:
    """Return what follows an earlier turn, up to and including `end_token`, but does not follow the last turn."""
    start = common_prefix_length(after_last, after_earlier)
    return after_earlier[start : after_earlier.index(end_token) + len(end_token)]
