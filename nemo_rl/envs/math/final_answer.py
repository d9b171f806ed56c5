"""Finding the answer that a text commits to."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_rl.envs.math import qualifiers
from nemo_rl.envs.math.expressions import Span, expressions, sides
from nemo_rl.envs.math.labels import Label, label_of
from nemo_rl.envs.math.notation import CLOSE, OPEN, SCALE, is_decimal, number, undress

_MARKER = re.compile(
    r"""
      \#{4} (?!\#) (?= \s{0,9} (?: (?!\d{1,9}[.)]\ +[\w*])[^\sA-Za-z\#*] | \S.{0,500}\s*\Z))  # not a Markdown heading
    | ^A: | (?i:\banswer) (?: (?P<sentence>\ is\b)\ ?:? | [*\ ]{0,4}:)
    """,
    re.MULTILINE | re.VERBOSE,
)
_LAST_BOX = re.compile(r".*(\\(?:boxed|fbox|framebox)\s*\{(?!\s*\})|<answer>(?!\s*</))", re.DOTALL)
_LAST_MARKER = re.compile(r".*(####\s{0,9}[^\sA-Za-z#]|\bA:|[aA](?:nswer|NSWER)(?: is\b| IS\b|\**:))", re.DOTALL)
_BOX = re.compile(f"{OPEN}([^{OPEN}{CLOSE}]*){CLOSE}")
_BOXES = re.compile(rf"(?<!\S)(?:\w = )?[^\s⟦]*+⟦(?:[^⟦⟧]*+⟧[^⟦.\n]*+\s*⟦+)*[^⟧]*+⟧\S*(?: {SCALE})?")
_BOX_WITH_UNIT = re.compile(r"⟦[\d.,/ -]+⟧(?: [\w/^{}]+){1,2}\.?")
_SENTENCE_END = re.compile(r"\n|[.?](?:\s|\Z)|\Z")
_WHOLE_SENTENCES = re.compile(r".*(?:\n|\.\s|(?<!\d)\.\Z)", re.DOTALL)  # a last "3." could go on as "3.5"
_PHRASE = re.compile(r"\s*(.*?)(?=\n|\.\s+[A-Z]|,?\s(?:because|since|which)\s|\Z)")
_QUESTION = re.compile(r"(?i)\W*or (?:is|was) it\b[^.?\n]*\?")
_LONGEST_LIST = 100
_MOST_MARKERS = 10
_REACH = 3000  # how many characters are read on each side of the answer, which bounds the work


@dataclass(frozen=True)
class FinalAnswer:
    expressions: list[str] = field(default_factory=list)  # several if it is a list; none if it is qualified or missing
    labels: list[tuple[object, Label]] = field(default_factory=list)  # each stated value, with the words beside it


def passages(reply: str) -> list[str]:
    """The undressed parts of a reply that may hold its answer: around the last mark, and then the end."""
    text = re.sub(r"\s{20,}", lambda space: "\n" if "\n" in space[0] else " ", reply)
    mark = _LAST_BOX.match(text) or _LAST_MARKER.match(text)
    at = mark.start(1) if mark else len(text)
    parts = [text[max(at - _REACH, 0) : at + _REACH]] + [text[-_REACH:]] * (at + _REACH < len(text))
    return [qualifiers.clarified(undress(part)) for part in parts]


def gold_answer(parts: list[str]) -> tuple[str, FinalAnswer]:
    """A gold answer's phrase and expressions. It is trusted: prose around its boxes and hedges count for nothing."""
    if not _BOX_WITH_UNIT.fullmatch(parts[0]):
        parts = _BOXES.findall(parts[0])[-1:] or parts
    answer = final_answer(parts)
    if not answer.expressions:
        answer = final_answer([qualifiers.DOUBT.sub("", part) for part in parts])
    return final_phrase(parts), answer


def final_answer(parts: Sequence[str]) -> FinalAnswer:
    """The final answer, for a question that is answered with numbers or formulas."""
    for text in parts:
        spans = _spans(text)
        index, marked = _locate(text, spans)
        if index is not None and (marked or text is parts[-1]):
            listed = _committed(text, spans, index)
            labels = [(_value(span), label_of(text, span)) for span in listed]
            return FinalAnswer(_statements(text, spans[index], listed), labels)
        if marked:
            break
    return FinalAnswer()


def final_phrase(parts: Sequence[str]) -> str:
    """The final answer, for a question that is answered in words. It is empty if it is qualified or one of several."""
    text = parts[0]
    found = list(_BOX.finditer(text))
    found = found or [phrase for mark in _MARKER.finditer(text) if (phrase := _PHRASE.match(text, mark.end()))]
    spans = [Span(*match.span(1), _bare(match[1])) for match in found if _bare(match[1])]
    if not spans:
        return _bare(text)
    index = len(spans) - 1 - _is_contrast(text, spans, len(spans) - 1)
    answer = _statements(text, spans[index], _committed(text, spans, index))
    return answer[0] if len(answer) == 1 and not qualifiers.reconsiders(text[spans[index].end :], answer[0]) else ""


def up_to_complete_answer(reply: str) -> str:
    """Of a reply that was cut off: the part that holds a marked and complete answer, or "" if it has none.

    Such an answer is in a closed box, or follows a marker in a sentence that has ended. So no continuation could
    have made it a longer one, as "35" is to "3".
    """
    if box := _LAST_BOX.match(reply):
        is_closed = undress(reply[box.start(1) : box.start(1) + _REACH]).startswith(OPEN)
        return reply if is_closed else ""
    sentences = _WHOLE_SENTENCES.match(reply)
    if not (sentences and _LAST_MARKER.match(sentences[0])):
        return ""
    text = passages(sentences[0])[0]
    index, is_marked = _locate(text, _spans(text))
    is_in_words = index is None
    return sentences[0] if is_marked or is_in_words else ""


def _spans(text: str) -> list[Span]:
    return expressions(re.sub(r"^A:", "::", text, flags=re.MULTILINE))  # that "A" is no variable


def _bare(phrase: str) -> str:
    return " ".join(phrase.strip(" \n.!*_:'").split()).casefold()


def _locate(text: str, spans: list[Span]) -> tuple[int | None, bool]:
    """The index of the expression that stands as the answer, and whether a box or a marker points to it."""

    def within(start: int, end: int) -> list[int]:
        return [index for index, span in enumerate(spans) if span.end > start and span.start < end]

    def last(indices: list[int]) -> int:
        index = indices[-1]
        explains = index > 0 and _is_working(text, spans[index]) and "\n" not in _before(text, spans, index)
        return index - (explains or _is_contrast(text, spans, index))

    def leads(start: int, index: int) -> bool:
        """Whether the expression comes first after `start`, and is not the beginning of a calculation."""
        if index + 1 < len(spans):
            between = _before(text, spans, index + 1)
            if qualifiers.computes(between) or (spans[index + 1].text[0] in "+*=" and "\n" not in between):
                return False
        lead = text[start : spans[index].start]
        return qualifiers.is_filler(lead) and not re.search(r"\b(?:sum|of)\b", lead)

    if boxes := list(_BOX.finditer(text)):
        if not (inside := within(*boxes[-1].span(1))):
            return None, True
        return last(inside[:1] if leads(boxes[-1].start(), inside[0]) else inside), True
    for marker in reversed(list(_MARKER.finditer(text))[-_MOST_MARKERS:]):
        if not (following := within(marker.end(), len(text))):
            continue
        start = len(text) - len(text[marker.end() :].lstrip())
        in_sentence = within(start, _sentence_end(text, start))
        if in_sentence and leads(start, in_sentence[0]):
            return in_sentence[0], True
        if not marker["sentence"]:  # the label of a worked solution, whose answer comes last
            return last(following), False
        if in_sentence:
            return last(in_sentence), True
    # A letter in prose is more often a name than the answer.
    numeric = [index for index, span in enumerate(spans) if re.search(r"[\d\\]", span.text)]
    return (last(numeric or within(0, len(text))) if spans else None), False


def _committed(text: str, spans: list[Span], index: int) -> list[Span]:
    """The expression at `index` and those listed with it, unless the prose around them qualifies any."""
    first = last = index
    while first > 0 and last - first < _LONGEST_LIST and _listed(text, spans, first):
        first -= 1
    while last + 1 < len(spans) and last - first < _LONGEST_LIST and _listed(text, spans, last + 1):
        last += 1
    before = re.split(r"(?m)^(?=####|A:|Answer ?:)", _before(text, spans, first))[-1]
    after, calculation = _before(text, spans, last + 1), _is_calculation(spans[first])
    is_operand = first > 0 and qualifiers.computes(before) and not calculation
    if last - first == _LONGEST_LIST or is_operand or qualifiers.qualified_before(before, calculation):
        return []
    # A box is a commitment, which a question to oneself does not undo.
    wonders = _is_boxed(text, spans[last]) and _QUESTION.match(text, spans[last].end)
    is_rivalled = not wonders and (qualifiers.offers_alternative(after) or _is_contested(text, spans, last))
    if is_rivalled or any(qualifiers.qualified_after(_before(text, spans, item + 1)) for item in {index, last}):
        return []
    return spans[first : last + 1]


def _statements(text: str, chosen: Span, listed: list[Span]) -> list[str]:
    """What each of the `listed` expressions states. If all have one value, `chosen` stands for them."""
    repeats = len(set(map(_value, listed))) == 1
    return [_stated(text, span) for span in ([chosen] if repeats else listed)]


def _listed(text: str, spans: list[Span], index: int) -> bool:
    """Whether the expression at `index` and the one before it are items of one list."""
    previous, span, between = spans[index - 1], spans[index], _before(text, spans, index)
    if _is_boxed(text, previous) and _QUESTION.match(text, previous.end):
        return False
    if qualifiers.hedges(between):  # but "T + M, or 2 + 3 = 5" and "half as tall as Tom, or 6 / 2 = 3" restate
        is_number = number(sides(previous.text)[-1]) is not None
        return not _is_calculation(span) or (is_number and not re.search(r"(?: \w+){4}, or\W*$", between))
    same_box = _is_boxed(text, span) and OPEN not in text[previous.end : span.end]
    marked_twice = _is_marked(text, previous) and _is_marked(text, span) and not same_box
    after_unit = re.sub(r"\A ?[a-z]+\b", "", between)
    if marked_twice and not qualifiers.contrasts(between) and qualifiers.is_filler(after_unit):
        return True
    calculates = not same_box and (_is_calculation(previous) or _is_calculation(span))
    if calculates or _is_working(text, span) or (_is_boxed(text, previous) and not between.strip()):
        return False
    if re.search(r"\n|\.", between):
        return _stands_alone(text, previous) and _stands_alone(text, span) and not re.search(r"\w", between)
    return qualifiers.lists(between)


def _is_contested(text: str, spans: list[Span], index: int) -> bool:
    """Whether the text goes on to give another value as the answer, or to rule this one out."""
    if index + 1 == len(spans):
        return False
    answer, following, between = spans[index], spans[index + 1], _before(text, spans, index + 1)
    for later in range(index + 1, len(spans)):
        prose = _before(text, spans, later)
        if _value(spans[later]) == _value(answer):
            if qualifiers.contrasts(re.split(r"\b(?:is|'s)\b", prose)[-1]):
                return True
        elif spans[later].start < _sentence_end(text, answer.end) and qualifiers.hedges(prose):
            return True
        elif _is_marked(text, spans[later]) or re.search(rf"{qualifiers.CONCLUSION}\s*\Z", prose):
            numbers = number(spans[later].text.lstrip("= ")), number(sides(answer.text)[-1])
            if None not in numbers and not qualifiers.contrasts(prose):
                return True
    if _value(following) == _value(answer) or qualifiers.contrasts(between):
        return False
    if qualifiers.computes(between):
        return True
    if _is_working(text, following) or (_is_boxed(text, answer) and not between.strip()):
        return False
    is_bare = not re.search(r"\w", between) and _stands_alone(text, following)
    return is_bare or (bool(re.search(r"\d", following.text)) and qualifiers.competes(between))


def _stated(text: str, span: Span) -> str:
    """The expression, without the working that follows a marked result: 68, of "Answer: 68 = 23 + 45"."""
    parts, written = sides(span.text), text[span.start : span.end]
    if CLOSE in written and len(kept := sides(written[: written.rindex(CLOSE)])) < len(parts):
        result = parts[len(kept) - 1]
    elif len(parts) > 1 and is_decimal(parts[0]) and _is_marked(text, span) and OPEN not in written[1:]:
        result = parts[0]
    else:
        return span.text
    return "" if is_decimal(result) and is_decimal(parts[-1]) and number(result) != number(parts[-1]) else result


def _before(text: str, spans: list[Span], index: int) -> str:
    """The prose before the expression at `index`, which may be one past the last."""
    return text[spans[index - 1].end if index else 0 : spans[index].start if index < len(spans) else len(text)]


def _sentence_end(text: str, start: int) -> int:
    return next(_SENTENCE_END.finditer(text, start)).start()


def _is_contrast(text: str, spans: list[Span], index: int) -> bool:
    return index > 0 and qualifiers.contrasts(_before(text, spans, index))


def _is_boxed(text: str, span: Span) -> bool:
    return text.rfind(OPEN, 0, span.end) > text.rfind(CLOSE, 0, span.start)


def _is_marked(text: str, span: Span) -> bool:
    lead = text[max(span.start - 20, 0) : span.start]
    return _is_boxed(text, span) or bool(re.search(r"(?:####|\bA:|(?i:answer)(?: is ?:?| ?:))\s*\Z", lead))


def _is_working(text: str, span: Span) -> bool:
    """Whether it is a calculation in parentheses, which explains a result."""
    enclosed = text[span.start - 1 : span.start] == "(" or re.fullmatch(r"\([^(),]*\)", span.text)
    return bool(enclosed and re.search(r"\d ?[-+*\\]", span.text))


def _stands_alone(text: str, span: Span) -> bool:
    """Whether it is a number that makes a sentence or a line by itself."""
    starts = re.search(r"(?:\A|\n|\. )\Z", text[max(span.start - 2, 0) : span.start])
    return bool(starts and _SENTENCE_END.match(text, span.end)) and number(span.text) is not None


def _is_calculation(span: Span) -> bool:
    """Whether it is an equation that works something out, rather than one that names a value."""
    left, *others = sides(span.text)
    return bool(others) and not re.fullmatch(r"\\?[a-zA-Z]+(?:_\S+)?", left)


def _value(span: Span) -> object:
    """A key that is equal for two expressions that plainly say the same."""
    result = sides(span.text)[-1].strip("()")
    if (value := number(result.removesuffix("%").strip())) is None:
        return result.replace(" ", "")
    return value / 100 if result.endswith("%") else value
