"""The math grader."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any

from nemo_rl.chat.reasoning import reply
from nemo_rl.data.gold_answers import accepted_answers
from nemo_rl.envs.math.currency import currency_of
from nemo_rl.envs.math.expressions import has_words, sides
from nemo_rl.envs.math.final_answer import (
    FinalAnswer,
    final_answer,
    final_phrase,
    gold_answer,
    passages,
    up_to_complete_answer,
)
from nemo_rl.envs.math.labels import labels_agree
from nemo_rl.envs.math.notation import DECIMAL, SCALE, SCALES, is_decimal, number
from nemo_rl.envs.math.symbolic import equivalent
from nemo_rl.envs.math.units import differ_by_unit_case

_WORDS = re.compile(r"[^\W\d]{2,}(?:[ '-][^\W\d]+)*")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
# Without a power, a root, a quotient or a function, a formula can equal a number only as an unfinished sum or product.
_BEYOND_ARITHMETIC = re.compile(r"[\^/|]|sqrt|log|\\(?!times|cdot|pm|neq|leq|geq)[a-z]")
_TIME = re.compile(r"\d\d?:[0-5]\d[ap]?")
_SIGNIFICANT_DIGITS = 5
# The parser of formulas is slow, so it gets none that is longer or deeper than the gold answer by more than this.
_SPARE_LENGTH = 60
_SPARE_DEPTH = 3
_CUT_OFF = "no final answer: the completion was cut off before it marked one"


@dataclass(frozen=True)
class Grade:
    correct: bool
    extracted: str  # the response's final answer; empty if it commits to none
    expected: str
    verdict: str


def is_correct(response: str, answer: str | Sequence[str]) -> bool:
    """Whether the final answer of `response` equals `answer`. Any thread may call this.

    Reasoning is left out. The final answer is then the last `\\boxed{}` or `<answer>`, else what follows the last
    marker (`####`, `A:`, `Answer:`, `answer is`), else the last expression. It is wrong if it is denied, hedged,
    scaled, one of several, a sum or product left unevaluated, or in another unit than `answer`.

    Args:
        response: The model's completion.
        answer: The gold answer. It is found in the same way, so it may be a worked solution. It may also be a list of
            accepted answers, or the JSON text of one, such as `["1/2", "half"]`. The text `[1, 2]` is an interval or
            a vector. Nothing equals a list that cannot be decoded.
    """
    return grade(response, answer).correct


def grade(response: str, answer: str | Sequence[str], is_cut_off: bool = False) -> Grade:
    """The grade against the first accepted answer that the response equals, or else against the first of them.

    The last number of a response that a length limit has cut off may be half of one, or a step of the working. So
    such a response is correct only with an answer that is marked and complete.
    """
    try:
        accepted = accepted_answers(answer)
    except ValueError as error:
        return Grade(False, "", str(answer), f"the gold answer {error}")
    grades = []
    for gold in accepted:
        graded = _grade(response, gold)
        if is_cut_off and graded.extracted != _grade(up_to_complete_answer(reply(response)), gold).extracted:
            graded = Grade(False, "", graded.expected, _CUT_OFF)
        if graded.correct:
            return graded
        grades.append(graded)
    return replace(grades[0], expected=" or ".join(graded.expected for graded in grades))


def math_reward(
    responses: Sequence[str], answer: str, log_extra: Callable[[str, list[Any]], None], cut_off: Sequence[bool] = ()
) -> list[bool]:
    """Grade each response, and log what was compared. `cut_off` says which responses a length limit has ended."""
    grades = [
        grade(response, answer, is_cut_off)
        for response, is_cut_off in zip(responses, cut_off or [False] * len(responses), strict=True)
    ]
    log_extra("extracted_answer", [graded.extracted or None for graded in grades])
    log_extra("expected_answer", [graded.expected for graded in grades])
    log_extra("verdict", [graded.verdict for graded in grades])
    return [graded.correct for graded in grades]


def _grade(response: str, answer: str) -> Grade:
    phrase, gold = gold_answer(passages(reply(answer)))
    written = passages(reply(response))
    is_in_words = not gold.expressions or _WORDS.fullmatch(phrase)
    if is_in_words or (has_words(phrase) and phrase == final_phrase(written)):
        extracted, expected = final_phrase(written), phrase
        correct = bool(phrase) and extracted == phrase
        # A phrase has lost its letter case and its currency signs.
        given = final_answer(written) if correct and gold.labels else FinalAnswer()
    else:
        given = final_answer(written)
        extracted, expected = ", ".join(given.expressions), ", ".join(gold.expressions)
        correct = bool(given.expressions) and _equal(gold.expressions, given.expressions)
    if correct and not _words_agree(_with_currency(gold, answer), _with_currency(given, response)):
        return Grade(False, extracted, expected, "not equal: the words beside the number differ")
    return Grade(correct, extracted, expected, _verdict(correct, extracted, response))


def _verdict(correct: bool, extracted: str, response: str) -> str:
    if extracted:
        return "equal" if correct else "not equal"
    if reply(response).strip():
        return "no final answer: it is missing, denied, hedged or contradicted"
    return "no reply: it is empty, or its reasoning is never closed"


def _with_currency(answer: FinalAnswer, text: str) -> FinalAnswer:
    """The answer was found in a text without currency signs, so they are looked up in the original."""
    labels = [(value, replace(label, currency=currency_of(reply(text), value))) for value, label in answer.labels]
    return replace(answer, labels=labels)


def _words_agree(gold: FinalAnswer, given: FinalAnswer) -> bool:
    """Whether each given value has the words that the gold answer has beside that value."""
    for value, label in given.labels:
        # A value in another form, such as a rounded one, may stand for any of the gold answer's.
        expected = [gold_label for gold_value, gold_label in gold.labels if gold_value == value]
        expected = expected or [gold_label for _, gold_label in gold.labels]
        if not any(labels_agree(gold_label, label) for gold_label in expected):
            return False
    return True


def _equal(golds: list[str], givens: list[str]) -> bool:
    """Whether two lists of expressions say the same. Of a calculation only the result counts."""
    gold = ", ".join(item if _VARIABLE.search(item) else sides(item)[-1] for item in golds)
    if len(sides(gold)) == 1:
        givens = [_result(item, rounded=is_decimal(gold)) for item in givens]
    given = ", ".join(givens)
    if not gold or not all(givens):
        return False
    if gold == given:
        return True
    if differ_by_unit_case(gold, given):  # math-verify ignores letter case
        return False
    # math-verify reads a time as a quotient, and drops the base of a numeral.
    times, bases = ([re.findall(part, side) for side in (gold, given)] for part in (r"[1-9]\d*", r"\d[A-F]*_\{?(\d+)"))
    if (any(map(_TIME.fullmatch, (gold, given))) and times[0] != times[1]) or (all(bases) and bases[0] != bases[1]):
        return False
    gold_values, given_values = _readings(gold, other=given), _readings(given, other=gold)
    if gold_values and given_values:
        return bool(gold_values & given_values) or _rounds(gold, given) or _rounds(given, gold)
    is_one_value = len(givens) == 1 and not _VARIABLE.search(re.sub("sqrt|log", "", given))
    if gold_values and not (is_one_value and _BEYOND_ARITHMETIC.search(given)):
        return False
    if len(given) > 2 * len(gold) + _SPARE_LENGTH or _depth(given) > _depth(gold) + _SPARE_DEPTH:
        return False
    return equivalent(_latex(gold), _latex(given))


def _result(calculation: str, rounded: bool) -> str:
    """The last side of a calculation; or, unless a rounded value is wanted, the last before it is rounded."""
    calculation = re.sub(r"(?<=\d) ?= ?[a-zA-Z]$", "", calculation)  # 20 = x
    exact = sides(calculation.split(r"\approx")[0])[-1]
    return exact if not rounded and re.search(r"[\d\\]", exact) else sides(calculation)[-1]


def _readings(expression: str, other: str) -> set[Fraction]:
    """The values of a plain number. Beside one that is no percentage, 10% may be 10 or 0.1."""
    value = number(expression.removesuffix("%").strip())
    if value is None:
        return set()
    return {value, value / 100} if expression.endswith("%") and not other.endswith("%") else {value}


def _rounds(decimal: str, fraction: str) -> bool:
    """Whether the one is the other, which has no end as a decimal, to enough places."""
    value, exact = number(decimal), number(fraction)
    if value is None or exact is None or not is_decimal(decimal):
        return False
    places = len(decimal.partition(".")[2])
    endless = pow(10, exact.denominator.bit_length(), exact.denominator) != 0
    precise = places >= _SIGNIFICANT_DIGITS and abs(value) * 10**places >= 10 ** (_SIGNIFICANT_DIGITS - 1)
    return endless and precise and round(exact, places) == value


def _depth(formula: str) -> int:
    return max(accumulate((sign in "({[") - (sign in ")}]") for sign in formula)) + formula.count("|") // 2


def _latex(formula: str) -> str:
    """The formula with its numbers as math-verify reads them."""
    if is_decimal(formula):
        return re.sub("[, ]", "", formula)
    formula = re.sub(rf"({DECIMAL})[eE]([-+]?\d+)", r"\1\\times 10^{\2}", formula)
    formula = re.sub(r"(?<![\\a-z])(pi|sin|cos|tan|log|ln)(?![a-z])", r"\\\1 ", formula)
    return re.sub(SCALE, lambda word: rf"\times {SCALES.get(word[0].casefold(), 1)}", formula)
