"""The tags with which chat templates set a model's reasoning apart from its reply.

The grader and the parser of tool calls both use them, so reasoning is neither an answer nor a call.
"""

import re

_NAME = r"(?:\w{1,12}[:|])?(?:think|thinking|thought|reasoning)(?:[:_]\w{1,20})?"
# The opening and the closing tag of each spelling. Such a closing tag has no other use.
_TAGS = (
    (f"<{_NAME}>", f"</{_NAME}>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma 4
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|open\|>think<\|sep\|>", r"<\|close\|>think<\|sep\|>"),
    (r"<\|plamo:begin_think:plamo\|>", r"<\|plamo:end_think:plamo\|>"),
    ("◁think▷", "◁/think▷"),
)
# Here the reasoning is a message of its own. Messages to tools may follow it, before the message to the user.
# Each format has the opening of the reasoning, the end of a message, and the opening of the message to the user.
_MESSAGES = (
    (r"<\|channel\|>analysis(?:<\|message\|>)?", r"<\|end\|>", r"<\|channel\|>final(?:<\|message\|>)?"),  # gpt-oss
    (r"to=self<\|message\|>", r"<\|eom\|>", r"to=user<\|message\|>|<\|start\|>assistant<\|message\|>"),  # Muse
    (r"<\|content_thinking\|>", r"<\|end_message\|>", r"<\|content_text\|>"),  # Inkling
)
# What a reply leaves out: the reasoning, and gpt-oss's commentary on its calls.
_BLOCKS = (
    *_TAGS,
    *((opening, to_user) for opening, _, to_user in _MESSAGES),
    (r"<\|channel\|>commentary(?:<\|message\|>)?", _MESSAGES[0][2]),
)
_REASONING_ENDS = [
    *((re.compile(opening), re.compile(closing)) for opening, closing in _TAGS),
    *((re.compile(opening), re.compile(f"{end}|{to_user}")) for opening, end, to_user in _MESSAGES),
]
CLOSING_TAG = re.compile("|".join(closing for _, closing in _TAGS))
# A header that goes on to name a recipient opens a call.
_REASONING_START = "|".join([*(tag for tag, _ in _TAGS), *(f"(?>{header})(?! to=)" for header, _, _ in _MESSAGES)])
REASONING_TAG = re.compile(f"{_REASONING_START}|{CLOSING_TAG.pattern}")
_OPENING = re.compile("|".join(opening for opening, _ in _BLOCKS))
_CLOSING = re.compile("|".join(closing for _, closing in _BLOCKS))
_PAIRS = [(re.compile(opening), re.compile(closing)) for opening, closing in _BLOCKS]
_MOST_BLOCKS = 1000  # a model that writes more is stuck in a loop
_CONTROL = re.compile(
    r"""
    < (?: [|\uff5c] [^<>\s]{1,40}+ | \w{1,40}+ \| | /?(?:s|assistant|response) | bos|eos|pad|unk | end_of_\w{1,20}+ ) >
    """,
    re.VERBOSE,
)
_TURN_END = re.compile(r"\[/(?:INST|SYSTEM_PROMPT)\]|\[e~\[|<(?:\w+:[be]os|[A-Za-z_]+_\d+)>|\n\W{0,4}(?i:assistant):")
# Inside a sentence that goes on, a tag is only spoken of: "Reason in <think> tags."
_LAST_OPENING = re.compile(rf"(?s:.*)((?<![\w,] )(?<![`'\"(])(?:{_OPENING.pattern})|(?:{_OPENING.pattern})(?=\s*\Z))")


def left_open(prompt_text: str) -> str:
    """The tag that opens reasoning in the last turn of a prompt with its special tokens, if it is not closed; or ""."""
    tag = _LAST_OPENING.match(prompt_text)
    is_open = tag and not any(end.search(prompt_text, tag.end()) for end in (_CONTROL, _CLOSING, _TURN_END))
    return tag[1] if tag and is_open else ""


def reasoning_spans(completion: str, call_pattern: str | None = None) -> list[tuple[int, int]]:
    """The start and the end of each stretch of reasoning, without its tags.

    Args:
        completion: The model's text, after any tag that the prompt has left open.
        call_pattern: Matches a whole tool call. A tag inside a call is part of an argument.
    """
    landmark = re.compile(
        f"(?P<opening>{_REASONING_START})|(?P<closing>{CLOSING_TAG.pattern})|{call_pattern or '(?!)'}"
    )
    spans: list[tuple[int, int]] = []
    position = 0
    while found := landmark.search(completion, position):
        position = found.end()
        if found["closing"]:  # it ends reasoning that the prompt opened
            spans = [(0, found.start())]
        elif found["opening"]:
            ends = next(closing for opening, closing in _REASONING_ENDS if opening.fullmatch(found["opening"]))
            closing = ends.search(completion, position)
            spans.append((position, closing.start() if closing else len(completion)))
            position = closing.end() if closing else len(completion)
    return spans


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
