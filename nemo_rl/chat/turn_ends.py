"""The tokens that end an assistant's turn, found by rendering small conversations with the chat template.

SFT's targets, the stopping of rollouts and an export's end-of-sequence ids all come from here.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

GENERATION_CONFIG = "generation_config.json"
REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")

_QUESTION, _ANSWER, _NEXT, _THOUGHT = "zqQuestion", "zqAnswer", "zqNext", "zqThought"
_ASKS, _ANSWERS = {"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
_TOOLS = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": _PARAMETERS}}]
_CALL_ID = "call00000"  # Mistral's templates insist on nine characters


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """A pattern that prefers the longest of `tokens`, as a tokenizer does. Without any, it never matches."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=lambda token: (-len(token), token)))) or "(?!)")


def common_length(left: Sequence[object], right: Sequence[object]) -> int:
    """The length of the common prefix of the two."""
    differing = (index for index, (a, b) in enumerate(zip(left, right, strict=False)) if a != b)
    return next(differing, min(len(left), len(right)))


@dataclass(frozen=True)
class TurnEnds:
    """The tokenizer's added tokens that end a turn, as text. A template that parts turns by plain text has none."""

    stops: tuple[str, ...] = ()  # after any of these, it is no longer the assistant's turn
    # It closes an earlier answer, but also parts of one answer, so it stops nothing: gpt-oss's <|end|>.
    inner: tuple[str, ...] = ()
    # Where the next role's token ends a turn, a conversation's last answer or call lacks this text.
    missing_after_text: str = ""
    missing_after_call: str = ""
    delimiters: tuple[str, ...] = ()  # the ends, and the token that opens the next turn
    headers: tuple[str, ...] = ()  # the other tokens that stand between two messages

    @classmethod
    def of(cls, tokenizer: Any, options: Mapping[str, Any]) -> Self:
        """Probe the tokenizer's chat template, which is given `options` as keyword arguments."""
        probe = _Probe(tokenizer, options)
        whole = probe.render([_ASKS, _ANSWERS, {"role": "user", "content": _NEXT}])
        last, earlier = _between(probe.render([_ASKS, _ANSWERS]), _ANSWER), _between(whole, _ANSWER, _NEXT)
        at_end, before_next = probe.tokens(last), probe.tokens(earlier)
        by_next_role = not at_end and bool(before_next)
        ends = probe.closing(at_end, before_next) or [*at_end[:1], *before_next[:1]]
        reasoned = probe.render([_ASKS, _ANSWERS | dict.fromkeys(REASONING_FIELDS, _THOUGHT)])
        inner = [end for end in ends[1:] if end in _between(reasoned, _THOUGHT, _ANSWER)]
        stops = [end for end in ends if end not in inner]

        last_call, earlier_call = probe.after_call()
        after_call, before_result = probe.tokens(last_call), probe.tokens(earlier_call)
        call_end: list[str] = []
        if stops and not {*stops} & {*before_result}:
            call_end = (
                before_result[len(after_call) :][:1] if by_next_role else probe.closing(after_call, before_result)
            )
        opener = probe.tokens(earlier.partition(ends[-1])[2])[:1] if ends and not by_next_role else []
        return cls(
            stops=(*stops, *call_end),
            inner=tuple(inner),
            missing_after_text=_missing(last, earlier, ends[0]) if by_next_role else "",
            missing_after_call=_missing(last_call, earlier_call, call_end[0]) if by_next_role and call_end else "",
            delimiters=(*ends, *call_end, *opener),
            # A user may well name the tags of reasoning, to ask for it.
            headers=tuple(
                t for t in [*probe.tokens(_between(whole, _QUESTION, _ANSWER)), *before_next] if "think" not in t
            ),
        )


def generation_settings(file: bytes | None, model_config: Any) -> dict[str, Any]:
    """Parse a model's generation_config.json. As in transformers, a file that is not JSON counts as none."""
    try:
        return dict(json.loads(file or ""))
    except (ValueError, TypeError):
        return {"eos_token_id": getattr(model_config.get_text_config(), "eos_token_id", None)}


def end_ids(ends: TurnEnds, tokenizer: Any, settings: Mapping[str, Any]) -> list[int]:
    """List the ids that end a turn, by the model's `generation_settings`, its tokenizer or the template."""
    given = settings.get("eos_token_id")
    ids = [*(given if isinstance(given, list) else [given]), tokenizer.eos_token_id]
    return [i for i in dict.fromkeys([*ids, *tokenizer.convert_tokens_to_ids(list(ends.stops))]) if i is not None]


class _Probe:
    def __init__(self, tokenizer: Any, options: Mapping[str, Any]) -> None:
        self._tokenizer, self._options = tokenizer, options
        self.tokens = any_of(filter(str.strip, tokenizer.get_added_vocab())).findall
        opening = self.tokens(self.render([_ASKS, _ANSWERS]).partition(_QUESTION)[0])
        self._opener = next((token for token in opening if token != tokenizer.bos_token), None)

    def render(self, messages: list[Any], tools: list[Any] | None = None) -> str:
        """Render the messages, after a system message if the template insists on one. Empty if it fails."""
        for system in ([], [{"role": "system", "content": "zqSystem"}]):
            try:
                return self._tokenizer.apply_chat_template(system + messages, tools, tokenize=False, **self._options)
            except Exception:  # a template is a program, and can raise anything
                continue
        return ""

    def closing(self, at_end: list[str], before_next: list[str]) -> list[str]:
        """The token that ends a turn, among those that follow it whether or not the conversation goes on."""
        shared = at_end[: common_length(at_end, before_next)]
        if self._opener in shared[1:]:  # the template opens a further turn unasked
            shared = shared[: shared.index(self._opener, 1)]
        return [self._tokenizer.eos_token] if self._tokenizer.eos_token in shared else shared[-1:]

    def after_call(self) -> tuple[str, str]:
        """What follows a call's arguments at the end of a conversation, and before the call's result."""
        result = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": _NEXT}
        for arguments in ({"x": _ANSWER}, f'{{"x": "{_ANSWER}"}}'):
            call = {"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": arguments}}
            messages = [_ASKS, {"role": "assistant", "content": "", "tool_calls": [call]}]
            if earlier := _between(self.render([*messages, result], _TOOLS), _ANSWER, _NEXT):
                return _between(self.render(messages, _TOOLS), _ANSWER), earlier
        return "", ""


def _between(text: str, first: str, second: str | None = None) -> str:
    """Return the text after `first` and before any `second`. Empty if either is missing."""
    rest = text.partition(first)[2]
    return rest if second is None else rest[: max(0, rest.find(second))]


def _missing(last: str, earlier: str, end: str) -> str:
    return earlier[common_length(last, earlier) : earlier.index(end) + len(end)]
