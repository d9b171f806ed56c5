"""Finding the final answer in a response or a gold answer, for the math grader.

The answer is in the last "box": `\\boxed{}` or `<answer>`, which normalised text shows as ⟦...⟧. Without a box it
follows the last "marker", such as `####` or `Answer:`. Without a marker it is the last expression. The answer is void
if the prose "qualifies" it, as by denying or hedging it (see `qualifiers.py`), or if a rival answer follows.

"Working" is a calculation that explains a result. "Filler" is words that add nothing, such as "is" and "exactly".

Most helpers take a normalised `text`, the `spans` of all its expressions, and an `index` into those spans.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from nemo_rl.envs.math import qualifiers
from nemo_rl.envs.math.expressions import Span, expressions, sides
from nemo_rl.envs.math.labels import Label, label_of
from nemo_rl.envs.math.notation import CLOSE, OPEN, SCALE, is_decimal, normalize_latex, parse_number

_MARKER = re.compile(
    r"""
      \#{4} (?!\#) (?= \s{0,9} (?: (?!\d{1,9}[.)]\ +[\w*])[^\sA-Za-z\#*] | \S.{0,500}\s*\Z))  # not a Markdown heading
    | ^A: | (?i:\banswer) (?: (?P<sentence>\ is\b)\ ?:? | [*\ ]{0,4}:)
    """,
    re.MULTILINE | re.VERBOSE,
)
# These two search a raw reply. The other patterns are for normalised text.
_LAST_BOX = re.compile(r".*(\\(?:boxed|fbox|framebox)\s*\{(?!\s*\})|<answer>(?!\s*</))", re.DOTALL)
_LAST_MARKER = re.compile(r".*(####\s{0,9}[^\sA-Za-z#]|\bA:|[aA](?:nswer|NSWER)(?: is\b| IS\b|\**:))", re.DOTALL)
_BOX = re.compile(f"{OPEN}([^{OPEN}{CLOSE}]*){CLOSE}")
# A run of boxes in one sentence, with the signs attached to them: "x = ⟦1⟧ or ⟦2⟧".
_BOXES = re.compile(rf"(?<!\S)(?:\w = )?[^\s⟦]*+⟦(?:[^⟦⟧]*+⟧[^⟦.\n]*+\s*⟦+)*[^⟧]*+⟧\S*(?: {SCALE})?")
_BOX_WITH_UNIT = re.compile(r"⟦[\d.,/ -]+⟧(?: [\w/^{}]+){1,2}\.?")  # "⟦5⟧ square feet"
_SENTENCE_END = re.compile(r"\n|[.?](?:\s|\Z)|\Z")
_WHOLE_SENTENCES = re.compile(r".*(?:\n|\.\s|(?<!\d)\.\Z)", re.DOTALL)  # a last "3." could go on as "3.5"
# An answer in words, up to the end of its sentence or the start of a reason.
_PHRASE = re.compile(r"\s*(.*?)(?=\n|\.\s+[A-Z]|,?\s(?:because|since|which)\s|\Z)")
_QUESTION = re.compile(r"(?i)\W*or (?:is|was) it\b[^.?\n]*\?")  # "Or is it 4?"
_MAX_LIST_LENGTH = 100  # in expressions. A longer list is no answer
_MAX_MARKERS = 10  # only this many markers are tried, counted from the end
_REACH = 3000  # how many characters are read on each side of the answer, which bounds the work


@dataclass(frozen=True)
class FinalAnswer:
    """An answer in numbers or formulas."""

    expressions: list[str] = field(default_factory=list)  # several if it is a list; none if it is qualified or missing
    labels: list[tuple[object, Label]] = field(default_factory=list)  # each stated value, with the words beside it


def passages(reply: str) -> list[str]:
    """Return the normalised parts of a reply that may hold its answer.

    The first part surrounds the last box or marker. If the reply goes on beyond that part, a second part holds the
    reply's end.
    """
    text = re.sub(r"\s{20,}", lambda space: "\n" if "\n" in space[0] else " ", reply)
    mark = _LAST_BOX.match(text) or _LAST_MARKER.match(text)
    position = mark.start(1) if mark else len(text)
    parts = [text[max(position - _REACH, 0) : position + _REACH]]
    if position + _REACH < len(text):
        parts.append(text[-_REACH:])
    return [qualifiers.insert_cues(normalize_latex(part)) for part in parts]


def gold_answer(parts: list[str]) -> tuple[str, FinalAnswer]:
    """Read a gold answer's `passages` both as a phrase and as expressions.

    A gold answer is trusted, so hedges and the prose around its boxes are ignored.
    """
    if not _BOX_WITH_UNIT.fullmatch(parts[0]):
        parts = _BOXES.findall(parts[0])[-1:] or parts
    answer = final_answer(parts)
    if not answer.expressions:
        answer = final_answer([qualifiers.DOUBT.sub("", part) for part in parts])
    return final_phrase(parts), answer


def final_answer(parts: Sequence[str]) -> FinalAnswer:
    """Find the final answer in a reply's `passages`, for a question that is answered with numbers or formulas."""
    for text in parts:
        spans = _expression_spans(text)
        index, is_marked = _locate(text, spans)
        if index is not None and (is_marked or text is parts[-1]):
            listed = _unqualified_list(text, spans, index)
            labels = [(_value_key(span), label_of(text, span)) for span in listed]
            return FinalAnswer(_answer_texts(text, spans[index], listed), labels)
        if is_marked:
            break
    return FinalAnswer()


def final_phrase(parts: Sequence[str]) -> str:
    """Find the final answer in a reply's `passages`, for a question that is answered in words.

    Returns the phrase in lower case, or "" if it is qualified or one of several.
    """
    text = parts[0]
    found: list[re.Match[str] | None] = list(_BOX.finditer(text))
    if not found:
        found = [_PHRASE.match(text, marker.end()) for marker in _MARKER.finditer(text)]
    spans = [Span(*match.span(1), _bare_phrase(match[1])) for match in found if match and _bare_phrase(match[1])]
    if not spans:
        return _bare_phrase(text)
    index = len(spans) - 1
    if _is_contrast(text, spans, index):  # "⟦north⟧, not ⟦south⟧"
        index -= 1
    answer = _answer_texts(text, spans[index], _unqualified_list(text, spans, index))
    if len(answer) != 1 or qualifiers.names_another_phrase(text[spans[index].end :], answer[0]):
        return ""
    return answer[0]


def up_to_complete_answer(reply: str) -> str:
    """Return the start of a cut-off reply that holds a marked and complete answer, or "" if it has none.

    Such an answer is in a closed box, or follows a marker in a sentence that has ended. So no continuation could
    have changed it, in the way that "3" could become "35".
    """
    box = _LAST_BOX.match(reply)
    if box:
        is_closed = normalize_latex(reply[box.start(1) : box.start(1) + _REACH]).startswith(OPEN)
        return reply if is_closed else ""
    sentences = _WHOLE_SENTENCES.match(reply)
    if not (sentences and _LAST_MARKER.match(sentences[0])):
        return ""
    text = passages(sentences[0])[0]
    index, is_marked = _locate(text, _expression_spans(text))
    is_in_words = index is None
    return sentences[0] if is_marked or is_in_words else ""


def _expression_spans(text: str) -> list[Span]:
    return expressions(re.sub(r"^A:", "::", text, flags=re.MULTILINE))  # the marker "A:" is not a variable


def _bare_phrase(phrase: str) -> str:
    """Strip a phrase of its letter case, extra spaces and surrounding punctuation."""
    return " ".join(phrase.strip(" \n.!*_:'").split()).casefold()


def _locate(text: str, spans: list[Span]) -> tuple[int | None, bool]:
    """Return the index of the expression that stands as the answer, and whether a box or a marker points to it."""
    boxes = list(_BOX.finditer(text))
    if boxes:
        inside = _indices_within(spans, *boxes[-1].span(1))
        if not inside:
            return None, True
        if _comes_first(text, spans, inside[0], start=boxes[-1].start()):
            inside = inside[:1]
        return _last_result(text, spans, inside), True

    for marker in reversed(list(_MARKER.finditer(text))[-_MAX_MARKERS:]):
        following = _indices_within(spans, marker.end(), len(text))
        if not following:
            continue
        start = len(text) - len(text[marker.end() :].lstrip())
        in_sentence = _indices_within(spans, start, _sentence_end(text, start))
        if in_sentence and _comes_first(text, spans, in_sentence[0], start):
            return in_sentence[0], True
        if not marker["sentence"]:  # a marker such as "A:" before a worked solution, whose answer comes last
            return _last_result(text, spans, following), False
        if in_sentence:
            return _last_result(text, spans, in_sentence), True

    if not spans:
        return None, False
    # A letter in prose is more often a name than the answer.
    numeric = [index for index, span in enumerate(spans) if re.search(r"[\d\\]", span.text)]
    return _last_result(text, spans, numeric or _indices_within(spans, 0, len(text))), False


def _indices_within(spans: list[Span], start: int, end: int) -> list[int]:
    return [index for index, span in enumerate(spans) if span.end > start and span.start < end]


def _last_result(text: str, spans: list[Span], indices: list[int]) -> int:
    """Return the last of `indices`. If that expression is only working or is ruled out, return the index before it."""
    index = indices[-1]
    explains = index > 0 and _is_working(text, spans[index]) and "\n" not in _prose_before(text, spans, index)
    return index - 1 if explains or _is_contrast(text, spans, index) else index


def _comes_first(text: str, spans: list[Span], index: int, start: int) -> bool:
    """Whether only filler stands between position `start` and the expression, and no calculation goes on from it."""
    if index + 1 < len(spans):
        between = _prose_before(text, spans, index + 1)
        if qualifiers.is_operation(between) or (spans[index + 1].text[0] in "+*=" and "\n" not in between):
            return False
    lead = text[start : spans[index].start]
    return qualifiers.is_filler(lead) and not re.search(r"\b(?:sum|of)\b", lead)


def _unqualified_list(text: str, spans: list[Span], index: int) -> list[Span]:
    """Return the expression at `index` with any that are listed beside it, or [] if the prose qualifies them."""
    first = last = index
    while first > 0 and last - first < _MAX_LIST_LENGTH and _continues_list(text, spans, first):
        first -= 1
    while last + 1 < len(spans) and last - first < _MAX_LIST_LENGTH and _continues_list(text, spans, last + 1):
        last += 1
    if last - first == _MAX_LIST_LENGTH:
        return []

    # Prose before a marker that begins a line does not qualify the answer.
    before = re.split(r"(?m)^(?=####|A:|Answer ?:)", _prose_before(text, spans, first))[-1]
    is_calculation = _is_calculation(spans[first])
    is_operand = first > 0 and qualifiers.is_operation(before) and not is_calculation
    if is_operand or qualifiers.qualified_before(before, is_calculation):
        return []

    # A box is a commitment, which a question to oneself does not undo.
    only_wonders = _is_boxed(text, spans[last]) and _QUESTION.match(text, spans[last].end)
    after = _prose_before(text, spans, last + 1)
    if not only_wonders and (qualifiers.offers_alternative(after) or _is_contested(text, spans, last)):
        return []
    if qualifiers.qualified_after(after):
        return []
    if index != last and qualifiers.qualified_after(_prose_before(text, spans, index + 1)):
        return []
    return spans[first : last + 1]


def _answer_texts(text: str, chosen: Span, listed: list[Span]) -> list[str]:
    """Return the text of each `listed` expression. If all have the same value, return only that of `chosen`."""
    repeats = len(set(map(_value_key, listed))) == 1
    return [_without_working(text, span) for span in ([chosen] if repeats else listed)]


def _continues_list(text: str, spans: list[Span], index: int) -> bool:
    """Whether the expression at `index` and the one before it are items of one list."""
    previous = spans[index - 1]
    span = spans[index]
    between = _prose_before(text, spans, index)
    if _is_boxed(text, previous) and _QUESTION.match(text, previous.end):
        return False
    if qualifiers.is_second_guess(between):  # but "T + M, or 2 + 3 = 5" and "half as tall as Tom, or 6 / 2 = 3" restate
        is_number = parse_number(sides(previous.text)[-1]) is not None
        return not _is_calculation(span) or (is_number and not re.search(r"(?: \w+){4}, or\W*$", between))

    # Two boxes or markers with only filler between them: "⟦2⟧ ⟦3⟧".
    same_box = _is_boxed(text, span) and OPEN not in text[previous.end : span.end]
    marked_twice = _is_marked(text, previous) and _is_marked(text, span) and not same_box
    after_unit = re.sub(r"\A ?[a-z]+\b", "", between)
    if marked_twice and not qualifiers.is_contrast(between) and qualifiers.is_filler(after_unit):
        return True
    calculates = not same_box and (_is_calculation(previous) or _is_calculation(span))
    if calculates or _is_working(text, span) or (_is_boxed(text, previous) and not between.strip()):
        return False
    if re.search(r"\n|\.", between):  # across sentences or lines, only bare numbers form a list
        return _stands_alone(text, previous) and _stands_alone(text, span) and not re.search(r"\w", between)
    return qualifiers.is_list_separator(between)


def _is_contested(text: str, spans: list[Span], index: int) -> bool:
    """Whether the text goes on to give another value as the answer, or to rule out the answer at `index`."""
    if index + 1 == len(spans):
        return False
    answer = spans[index]
    for later in range(index + 1, len(spans)):
        prose = _prose_before(text, spans, later)
        if _value_key(spans[later]) == _value_key(answer):
            if qualifiers.is_contrast(re.split(r"\b(?:is|'s)\b", prose)[-1]):  # "⟦3⟧. It is not 3"
                return True
        elif spans[later].start < _sentence_end(text, answer.end) and qualifiers.is_second_guess(prose):
            return True
        elif _is_marked(text, spans[later]) or re.search(rf"{qualifiers.CONCLUSION}\s*\Z", prose):
            numbers = parse_number(spans[later].text.lstrip("= ")), parse_number(sides(answer.text)[-1])
            if None not in numbers and not qualifiers.is_contrast(prose):
                return True

    # The very next expression may also be a rival without any marker.
    following = spans[index + 1]
    between = _prose_before(text, spans, index + 1)
    if _value_key(following) == _value_key(answer) or qualifiers.is_contrast(between):
        return False
    if qualifiers.is_operation(between):
        return True
    if _is_working(text, following) or (_is_boxed(text, answer) and not between.strip()):
        return False
    is_bare = not re.search(r"\w", between) and _stands_alone(text, following)
    return is_bare or (bool(re.search(r"\d", following.text)) and qualifiers.is_rival_answer(between))


def _without_working(text: str, span: Span) -> str:
    """Return the expression without any working that follows a marked result: 68, of "Answer: 68 = 23 + 45".

    Returns "" if the working ends in another number than the result.
    """
    parts = sides(span.text)
    written = text[span.start : span.end]
    boxed_side_count = len(sides(written[: written.rindex(CLOSE)])) if CLOSE in written else len(parts)
    if boxed_side_count < len(parts):
        result = parts[boxed_side_count - 1]
    elif len(parts) > 1 and is_decimal(parts[0]) and _is_marked(text, span) and OPEN not in written[1:]:
        result = parts[0]
    else:
        return span.text
    return (
        ""
        if is_decimal(result) and is_decimal(parts[-1]) and parse_number(result) != parse_number(parts[-1])
        else result
    )


def _prose_before(text: str, spans: list[Span], index: int) -> str:
    """Return the prose between the expression at `index` and the one before it. `index` may be one past the last."""
    start = spans[index - 1].end if index else 0
    end = spans[index].start if index < len(spans) else len(text)
    return text[start:end]


def _sentence_end(text: str, start: int) -> int:
    return next(_SENTENCE_END.finditer(text, start)).start()


def _is_contrast(text: str, spans: list[Span], index: int) -> bool:
    """Whether the expression is named only to be ruled out, as 70 is in "68, not 70"."""
    return index > 0 and qualifiers.is_contrast(_prose_before(text, spans, index))


def _is_boxed(text: str, span: Span) -> bool:
    return text.rfind(OPEN, 0, span.end) > text.rfind(CLOSE, 0, span.start)


def _is_marked(text: str, span: Span) -> bool:
    """Whether the expression is in a box, or directly follows a marker."""
    lead = text[max(span.start - 20, 0) : span.start]
    return _is_boxed(text, span) or bool(re.search(r"(?:####|\bA:|(?i:answer)(?: is ?:?| ?:))\s*\Z", lead))


def _is_working(text: str, span: Span) -> bool:
    """Whether the expression is a calculation in parentheses, which explains a result."""
    enclosed = text[span.start - 1 : span.start] == "(" or re.fullmatch(r"\([^(),]*\)", span.text)
    return bool(enclosed and re.search(r"\d ?[-+*\\]", span.text))


def _stands_alone(text: str, span: Span) -> bool:
    """Whether the expression is a number that makes a sentence or a line by itself."""
    starts = re.search(r"(?:\A|\n|\. )\Z", text[max(span.start - 2, 0) : span.start])
    return bool(starts and _SENTENCE_END.match(text, span.end)) and parse_number(span.text) is not None


def _is_calculation(span: Span) -> bool:
    """Whether the expression is an equation that works something out, rather than one that names a value."""
    left, *others = sides(span.text)
    return bool(others) and not re.fullmatch(r"\\?[a-zA-Z]+(?:_\S+)?", left)


def _value_key(span: Span) -> object:
    """Return a key that is equal for two expressions that plainly say the same."""
    result = sides(span.text)[-1].strip("()")
    value = parse_number(result.removesuffix("%").strip())
    if value is None:
        return result.replace(" ", "")
    return value / 100 if result.endswith("%") else value
