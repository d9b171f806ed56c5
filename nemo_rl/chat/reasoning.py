"""Telling a model's reasoning from its reply in sampled text, under the tags of every common model family.

The math grader and the parser of tool calls both use this, so that reasoning counts neither as an answer nor as a
call. The grader's processes import it, so it must use only the standard library.
"""

import re

# The name in a reasoning tag, such as `think`, with an optional prefix or suffix, as in `seed:think`.
_NAME = r"(?:\w{1,12}[:|])?(?:think|thinking|thought|reasoning)(?:[:_]\w{1,20})?"
# Patterns of the opening and the closing tag, for each family. These closing tags only ever end reasoning.
_TAG_PAIRS = (
    (f"<{_NAME}>", f"</{_NAME}>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma 4
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|open\|>think<\|sep\|>", r"<\|close\|>think<\|sep\|>"),
    (r"<\|plamo:begin_think:plamo\|>", r"<\|plamo:end_think:plamo\|>"),
    ("◁think▷", "◁/think▷"),
)
# In these formats the reasoning is a separate message. Messages to tools may come between it and the final reply.
# Each format has three patterns: the header of the reasoning, the end of a message, and the header of the final reply.
_MESSAGE_FORMATS = (
    (r"<\|channel\|>analysis(?:<\|message\|>)?", r"<\|end\|>", r"<\|channel\|>final(?:<\|message\|>)?"),  # gpt-oss
    (r"to=self<\|message\|>", r"<\|eom\|>", r"to=user<\|message\|>|<\|start\|>assistant<\|message\|>"),  # Muse
    (r"<\|content_thinking\|>", r"<\|end_message\|>", r"<\|content_text\|>"),  # Inkling
)

# For `reasoning_spans`, which finds the reasoning alone, and so leaves any tool calls after it outside.
_REASONING_DELIMITERS = [
    *((re.compile(opening), re.compile(closing)) for opening, closing in _TAG_PAIRS),
    *((re.compile(header), re.compile(f"{end}|{to_user}")) for header, end, to_user in _MESSAGE_FORMATS),
]
_REASONING_START = "|".join(
    [
        *(opening for opening, _ in _TAG_PAIRS),
        # A header that goes on to name a recipient opens a call.
        *(f"(?>{header})(?! to=)" for header, _, _ in _MESSAGE_FORMATS),
    ]
)
CLOSING_TAG = re.compile("|".join(closing for _, closing in _TAG_PAIRS))
REASONING_TAG = re.compile(f"{_REASONING_START}|{CLOSING_TAG.pattern}")

# For `strip_reasoning`. A block is text that is not meant for the user: reasoning, or gpt-oss's commentary on calls.
_GPT_OSS_TO_USER = _MESSAGE_FORMATS[0][2]
_BLOCKS = (
    *_TAG_PAIRS,
    *((header, to_user) for header, _, to_user in _MESSAGE_FORMATS),
    (r"<\|channel\|>commentary(?:<\|message\|>)?", _GPT_OSS_TO_USER),
)
_BLOCK_DELIMITERS = [(re.compile(opening), re.compile(closing)) for opening, closing in _BLOCKS]
_BLOCK_START = re.compile("|".join(opening for opening, _ in _BLOCKS))
_BLOCK_END = re.compile("|".join(closing for _, closing in _BLOCKS))
_MAX_BLOCKS = 1000  # a model that writes more is stuck in a loop

# Special tokens such as <|im_end|>, </s> and <end_of_turn>.
_CONTROL_TOKEN = re.compile(
    r"""
    < (?: [|\uff5c] [^<>\s]{1,40}+ | \w{1,40}+ \| | /?(?:s|assistant|response) | bos|eos|pad|unk | end_of_\w{1,20}+ ) >
    """,
    re.VERBOSE,
)
# Other signs that a turn has ended, such as [/INST], or `Assistant:` at the start of a line.
_TURN_END = re.compile(r"\[/(?:INST|SYSTEM_PROMPT)\]|\[e~\[|<(?:\w+:[be]os|[A-Za-z_]+_\d+)>|\n\W{0,4}(?i:assistant):")
# Captures the last tag that opens a block. Inside a sentence that goes on, a tag is only mentioned, and does not
# count: "Reason in <think> tags."
_LAST_BLOCK_START = re.compile(
    rf"(?s:.*)((?<![\w,] )(?<![`'\"(])(?:{_BLOCK_START.pattern})|(?:{_BLOCK_START.pattern})(?=\s*\Z))"
)


def unclosed_reasoning_tag(prompt_text: str) -> str:
    """Return the tag with which a prompt's last turn opens reasoning and does not close it, or else "".

    `prompt_text` must have its special tokens. A completion of such a prompt begins inside the reasoning.
    """
    tag = _LAST_BLOCK_START.match(prompt_text)
    if not tag:
        return ""
    is_closed = any(end.search(prompt_text, tag.end()) for end in (_CONTROL_TOKEN, _BLOCK_END, _TURN_END))
    return "" if is_closed else tag[1]


def reasoning_spans(completion: str, call_pattern: str | None = None) -> list[tuple[int, int]]:
    """Return the start and the end of each stretch of reasoning, without its tags.

    Args:
        completion: The model's text, with the prompt's `unclosed_reasoning_tag` put before it.
        call_pattern: Matches a whole tool call. A tag inside a call is part of an argument, and is skipped.
    """
    tag_or_call = re.compile(
        f"(?P<opening>{_REASONING_START})|(?P<closing>{CLOSING_TAG.pattern})|{call_pattern or '(?!)'}"
    )
    spans: list[tuple[int, int]] = []
    position = 0
    while found := tag_or_call.search(completion, position):
        position = found.end()
        if found["closing"]:  # it ends reasoning that the prompt opened
            spans = [(0, found.start())]
        elif found["opening"]:
            closing = _closing_for(found["opening"], _REASONING_DELIMITERS).search(completion, position)
            spans.append((position, closing.start() if closing else len(completion)))
            position = closing.end() if closing else len(completion)
    return spans


def strip_reasoning(completion: str) -> str:
    """Return a completion without its reasoning and its control tokens. It is empty if reasoning is never closed."""
    parts = []
    position = 0
    while opening := _BLOCK_START.search(completion, position):
        parts.append(completion[position : opening.start()])
        closing = _closing_for(opening[0], _BLOCK_DELIMITERS).search(completion, opening.end())
        if not closing or len(parts) > _MAX_BLOCKS:
            return ""
        position = closing.end()
    outside_blocks = "\n".join([*parts, completion[position:]])
    # A closing tag that is left over ends reasoning that the prompt opened.
    return _CONTROL_TOKEN.sub(" ", _BLOCK_END.split(outside_blocks)[-1])


def _closing_for(tag: str, delimiters: list[tuple[re.Pattern[str], re.Pattern[str]]]) -> re.Pattern[str]:
    """Return the pattern that closes what `tag` opens."""
    return next(closing for opening, closing in delimiters if opening.fullmatch(tag))
