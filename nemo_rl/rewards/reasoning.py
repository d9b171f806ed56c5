"""The tags with which chat templates set a model's reasoning apart from its reply."""

import re

_NAME = r"(?:\w{1,12}[:|])?(?:think|thinking|thought|reasoning)(?:[:_]\w{1,20})?"
# The opening and the closing tag of each spelling. Such a closing tag has no other use.
_BLOCKS = (
    (f"<{_NAME}>", f"</{_NAME}>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma 4
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|open\|>think<\|sep\|>", r"<\|close\|>think<\|sep\|>"),
    (r"<\|plamo:begin_think:plamo\|>", r"<\|plamo:end_think:plamo\|>"),
    ("◁think▷", "◁/think▷"),
    # Here the reasoning is a message of its own, and lasts until the message to the user begins.
    (r"<\|channel\|>(?:analysis|commentary)(?:<\|message\|>)?", r"<\|channel\|>final(?:<\|message\|>)?"),  # gpt-oss
    (r"to=self<\|message\|>", r"to=user<\|message\|>|<\|start\|>assistant<\|message\|>"),  # Muse
    (r"<\|content_thinking\|>", r"<\|content_text\|>"),  # Inkling
)
_OPENING = re.compile("|".join(opening for opening, _ in _BLOCKS))
_CLOSING = re.compile("|".join(closing for _, closing in _BLOCKS))
_PAIRS = [(re.compile(opening), re.compile(closing)) for opening, closing in _BLOCKS]
_LAST_OPENING = re.compile(rf"(?:{_OPENING.pattern})\Z")
_LONGEST_TAG = 64
_MOST_BLOCKS = 1000  # a model that writes more is stuck in a loop
_CONTROL = re.compile(
    r"""
    < (?: [|\uff5c] [^<>\s]{1,40}+ | \w{1,40}+ \| | /?(?:s|assistant|response) | bos|eos|pad|unk | end_of_\w{1,20}+ ) >
    """,
    re.VERBOSE,
)


def left_open(prompt_tail: str) -> str:
    """The tag that opens reasoning, if the text ends with one apart from whitespace; else ""."""
    tag = _LAST_OPENING.search(prompt_tail.rstrip()[-_LONGEST_TAG:])
    return tag[0] if tag else ""


def reply(completion: str) -> str:
    """The completion without its reasoning and its control tokens. It is empty if reasoning is never closed."""
    parts, position = [], 0
    while opening := _OPENING.search(completion, position):
        parts.append(completion[position : opening.start()])
        ends = next(closing for opens, closing in _PAIRS if opens.fullmatch(opening[0]))
        closing = ends.search(completion, opening.end())
        if not closing or len(parts) > _MOST_BLOCKS:
            return ""
        position = closing.end()
    outside = "\n".join([*parts, completion[position:]])
    # A closing tag that is left over ends reasoning that the prompt opened.
    return _CONTROL.sub(" ", _CLOSING.split(outside)[-1])
