"""Finding the program in a completion, for the reward `code`."""

import re

from nemo_rl.chat.reasoning import reasoning_spans

_PYTHON_TAGS = ("python", "python3", "py", "py3")
# A fence may open after other text on its line, but a sentence that only mentions one goes on after it.
_OPENING_FENCE = re.compile(r"(?<![`~])(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[\w+#.-]*+)(?:[ :]\w*+[=.]\S++)?\s*+$")
_FENCED = r"```(?s:.*?)```"
# A whole comment or string of Python. A string that never ends is no string.
_PYTHON_TOKEN = re.compile(
    r"""
    \# [^\n]*+
    | \\ [^\n]  # an escaped quote opens no string
    | (?P<triple>\"{3}|'{3}) (?:\\.|[^\\])*? (?P=triple)
    | (?P<quote>["']) (?:\\.|[^\\\n])*? (?P=quote)
    """,
    re.VERBOSE | re.DOTALL,
)


def last_python_block(completion: str) -> str | None:
    """Return the last block outside the reasoning that is marked as Python, or else the last one with no language.

    An unmarked block after a Python block usually shows its output. A block that is never closed ends with the text.
    """
    reply = completion.replace("\r\n", "\n")
    for start, end in reversed(reasoning_spans(reply, _FENCED)):  # a tag inside a block is part of the program
        reply = f"{reply[:start]}\n{reply[end:]}"

    blocks = [(tag, text) for tag, text in _blocks(reply) if text.strip()]
    marked = [text for tag, text in blocks if tag in _PYTHON_TAGS]
    unmarked = [text for tag, text in blocks if not tag]
    programs = marked or unmarked
    return dedented(programs[-1]) if programs else None


def dedented(source: str) -> str:
    """Remove the indentation that all lines share. Unlike `textwrap.dedent`, keep a blank line's further spaces."""
    lines = source.split("\n")
    indentations = [line[: len(line) - len(line.lstrip())] for line in lines if line.strip()]
    margin = min(indentations, key=len, default="")
    return "\n".join(line.removeprefix(margin) for line in lines)


def _blocks(reply: str) -> list[tuple[str, str]]:
    """Return the language and the text of each fenced block."""
    blocks: list[tuple[str, list[str]]] = []
    fence = None  # of the open block
    position = 0  # of the line in the reply
    string_end = 0  # of the last string of Python. A fence inside a string, as in a docstring's example, is text
    for line in reply.split("\n"):
        line_end = position + len(line)
        opening = _opening_fence(line)
        if fence and position >= string_end and line.lstrip().startswith(fence):
            fence = None
            # A fence with a language opens the next block: the earlier fence was only mentioned, or was left open.
            opening = opening if opening and opening["tag"] else None
        if fence is None:
            if opening:
                fence = opening["fence"]
                blocks.append((opening["tag"].lower(), []))
        else:
            tag, lines = blocks[-1]
            if not tag or tag in _PYTHON_TAGS:
                string_end = _end_of_strings(reply, max(position, string_end), line_end)
            if string_end <= line_end and line.rstrip().endswith(fence) and "#" not in line:
                lines.append(line.rstrip().rstrip(fence[0]))
                fence = None
            else:
                lines.append(line)
        position = line_end + 1
    return [(tag, "\n".join(lines)) for tag, lines in blocks]


def _opening_fence(line: str) -> re.Match[str] | None:
    opening = _OPENING_FENCE.search(line)
    ends_inline_code = opening and not opening["tag"] and line.count(opening["fence"]) % 2 == 0
    return None if ends_inline_code else opening


def _end_of_strings(reply: str, start: int, line_end: int) -> int:
    """Read Python from `start` to the end of its line, and on to the end of a string that is open there."""
    position = start
    while position < line_end:
        token = _PYTHON_TOKEN.match(reply, position)
        position = token.end() if token else position + 1
    return position
