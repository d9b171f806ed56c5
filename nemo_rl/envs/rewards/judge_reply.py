"""Reading the score from a judge's reply. docs/reference/judge-reward.md lists the forms that count."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass

from nemo_rl.chat.reasoning import CLOSING_TAG, REASONING_TAG, strip_reasoning

_NUMBER = r"(?P<number>[-+]?(?:\d{1,9}(?:\.\d{1,20})?|\.\d{1,20}))(?: ?(?:/|out of) ?(?P<scale>\d{1,9}(?:\.\d+)?))?"
_LABEL = r"(?:(?:the|my) )?(?:(?:final|overall|total) )?(?:score|rating|grade|verdict)"
_FORMS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        # At the start of a line or a sentence, and not followed by more of the sentence.
        rf"(?:^[# ]*|(?<=[.!?] ))(?P<text>{_LABEL} ?(?:[:=]|is:?|\n)\s*\[{{0,2}}{_NUMBER}\]{{0,2}})"
        r"(?=\.? *$|[.,;] | [-\u2013\u2014(]\D)",
        rf"(?P<text><score>\s*{_NUMBER}\s*</score>)(?=\.? *$)",
        rf"(?P<text>\[\[{_NUMBER}\]\])(?=\.? *$)",
        rf"(?P<text>\\boxed\{{{_NUMBER}\}})(?=\$*\.? *$)",
        rf"\A(?P<text>{_NUMBER})(?=\.? *$)",
        rf"^ *(?P<text>{_NUMBER})(?=\.?\Z)",
    )
]
_OBJECT_START = re.compile(r'(?=\{\s*")')
_FENCE_LINE = re.compile(r"^ *```\w* *$", re.MULTILINE)


class Unreadable(Exception):
    """A reply has no score that can be trusted. The message follows "the judge's reply"."""


@dataclass(frozen=True)
class _Statement:
    """A place where the reply states a score."""

    score: float
    scale: float | None  # the 10 of 7/10
    start: int
    end: int


def read_score(reply: str, completion: str, min_score: float, max_score: float) -> float:
    """Return the score that a reply gives to `completion`, on the judge's scale. Raises `Unreadable`."""
    # A closing tag alone ends reasoning that the judge's chat template has opened, unless it may be a quotation.
    if REASONING_TAG.match(reply.lstrip()) or (CLOSING_TAG.search(reply) and not CLOSING_TAG.search(completion)):
        reply = strip_reasoning(reply)
    reply, completion = _without_markup(reply), _without_markup(completion)

    statements = _statements(reply)
    own = [statement for statement in statements if not _is_quoted(statement, reply, completion, min_score)]
    if not own:
        raise Unreadable("only quotes a score from the completion" if statements else "has no score")
    verdict = own[-1]
    if _is_in(completion, reply[verdict.start : verdict.end]):
        verdict = min(own, key=lambda statement: statement.score)  # it may still be a quotation, which must not pay
    elif len({statement.score for statement in own}) > 1 and "\n" in reply[verdict.end :]:
        raise Unreadable("has several scores, and does not end with one")
    if not min_score <= verdict.score <= max_score or verdict.scale not in (None, max_score):
        raise Unreadable(f"has a score outside env.judge.min_score={min_score:g} to env.judge.max_score={max_score:g}")
    return verdict.score


def _without_markup(text: str) -> str:
    return _FENCE_LINE.sub("", text.replace("\r\n", "\n")).replace("*", "").replace("`", "").strip()


def _statements(reply: str) -> list[_Statement]:
    """Find the JSON objects with a score, and the scores in the text outside JSON objects, in order."""
    statements = []
    taken: list[range] = []
    for match in _OBJECT_START.finditer(reply):
        if not any(match.end() in span for span in taken):
            with suppress(ValueError, RecursionError):
                fields, end = json.JSONDecoder(strict=False).raw_decode(reply, match.end())
                taken.append(range(match.end(), end))
                starts_a_line = not reply[: match.end()].rpartition("\n")[2].strip()
                for key, value in fields.items() if starts_a_line or end == len(reply) else ():
                    if key.lower() == "score" and type(value) in (int, float, str):
                        statements.append(_Statement(float(str(value)), None, match.end(), end))
    for form in _FORMS:
        for match in form.finditer(reply):
            if not any(match.start("number") in span for span in taken):
                taken.append(range(*match.span("text")))
                scale = float(match["scale"]) if match["scale"] else None
                statements.append(_Statement(float(match["number"]), scale, *match.span("text")))
    return sorted(statements, key=lambda statement: statement.start)


def _is_quoted(statement: _Statement, reply: str, completion: str, min_score: float) -> bool:
    """Whether the completion has this statement, and the reply does not set it apart as its own verdict."""
    text = reply[statement.start : statement.end]
    before = reply[: statement.start].rstrip()
    if not _is_in(completion, text):
        return False
    goes_on = bool(reply[statement.end :].strip(". "))
    if goes_on and statement.score > min_score and not re.fullmatch(_NUMBER, text):
        return True
    if not before:
        return False
    line_before = before.rpartition("\n")[2].strip()
    last_words = line_before.split()[-3:]
    is_introduced = line_before.endswith((":", '"""')) or line_before.startswith(">")
    return is_introduced or _squeezed(" ".join([*last_words, text])) in _squeezed(completion)


def _is_in(completion: str, text: str) -> bool:
    """Whether a completion has this text. A bare number counts only as a line of its own."""
    if re.fullmatch(_NUMBER, text):
        return text in map(str.strip, completion.split("\n"))
    return _squeezed(text) in _squeezed(completion)


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())
