"""Grading a response against a gold answer.

`math_reward` is the reward function that `env.reward=math` selects. `is_correct` is the public function for users.

A *label* is the words beside a number, such as its unit. The *sides* of an expression are its parts between = or ≈.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any

from nemo_rl.chat.reasoning import strip_reasoning
from nemo_rl.data.gold_answers import accepted_answers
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
from nemo_rl.envs.math.notation import DECIMAL, SCALE, SCALES, is_decimal, parse_number
from nemo_rl.envs.math.symbolic import equivalent
from nemo_rl.envs.math.units import currency_of, differ_by_unit_case

_WORDS = re.compile(r"[^\W\d]{2,}(?:[ '-][^\W\d]+)*")
_VARIABLE = re.compile(r"(?<![\\a-zA-Z])[a-zA-Z]")
# Matches a power, a root, a quotient or a function. If the gold answer is a plain number, a formula without any of
# these is just an unevaluated sum or product, such as 2+3 for 5, and is wrong.
_BEYOND_ARITHMETIC = re.compile(r"[\^/|]|sqrt|log|\\(?!times|cdot|pm|neq|leq|geq)[a-z]")
_TIME = re.compile(r"\d\d?:[0-5]\d[ap]?")
_TIME_PART = re.compile(r"[1-9]\d*")  # hours or minutes, without leading zeros
_BASE = re.compile(r"\d[A-F]*_\{?(\d+)")  # the 2 of "101_2"
# To count as a fraction such as 1/3, a decimal needs this many significant digits and this many decimal places.
_SIGNIFICANT_DIGITS = 5
# The formula parser is slow. So an answer counts as wrong, unparsed, if it is longer than twice the gold answer plus
# `_LENGTH_MARGIN`, or if its brackets nest more than `_DEPTH_MARGIN` levels deeper than the gold answer's.
_LENGTH_MARGIN = 60
_DEPTH_MARGIN = 3
_CUT_OFF = "no final answer: the completion was cut off before it marked one"


@dataclass(frozen=True)
class Grade:
    """The result for one response. A run's stored samples show `extracted`, `expected` and `verdict`."""

    correct: bool
    extracted: str  # the response's final answer; empty if it commits to none
    expected: str
    verdict: str  # "equal", or why not


def is_correct(response: str, answer: str | Sequence[str]) -> bool:
    """Return whether the final answer of a response equals a gold answer. It is safe to call from any thread.

    This is the grader behind the math reward, and :doc:`/reference/rewards` lists its rules. In short, it ignores the
    model's reasoning. The final answer is the last ``\\boxed{}`` or `<answer>` tag. Failing that, it is the text after
    the last marker (`####`, `A:`, `Answer:`, `answer is`), or else the last expression.

    An answer counts as wrong if the text around it denies, hedges or scales it ("not 5", "maybe 5", "twice 5"). It is
    also wrong if it is one of several answers, is an unevaluated sum or product, or has a different unit than `answer`.

    Args:
        response: The model's completion.
        answer: The gold answer. Its final answer is extracted by the same rules, so it may be a worked solution. It may
            also be a list of accepted answers, or such a list as JSON text: `["1/2", "half"]`. The text `[1, 2]` is
            read as an interval or a vector. If a list cannot be decoded, every response is wrong.
    """
    return grade(response, answer).correct


def grade(response: str, answer: str | Sequence[str], is_cut_off: bool = False) -> Grade:
    """Grade a response against each accepted answer. Return the first correct grade, or else the first grade.

    `is_cut_off` says that a length limit ended the response. Its last number may then be incomplete, or only an
    intermediate result. So such a response is correct only if it has a complete answer in a box or after a marker.
    """
    try:
        accepted = accepted_answers(answer)
    except ValueError as error:
        return Grade(False, "", str(answer), f"the gold answer {error}")
    grades = []
    for gold in accepted:
        graded = _grade(response, gold)
        if is_cut_off:
            complete_part = up_to_complete_answer(strip_reasoning(response))
            if graded.extracted != _grade(complete_part, gold).extracted:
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
    """Grade against one gold answer: compare text if the gold answer is in words, and otherwise compare values."""
    gold_phrase, gold = gold_answer(passages(strip_reasoning(answer)))
    response_passages = passages(strip_reasoning(response))
    is_in_words = not gold.expressions or _WORDS.fullmatch(gold_phrase)
    if is_in_words or (has_words(gold_phrase) and gold_phrase == final_phrase(response_passages)):
        extracted = final_phrase(response_passages)
        expected = gold_phrase
        correct = bool(gold_phrase) and extracted == gold_phrase
        # A phrase has lost its letter case and its currency signs, so the labels are still compared below.
        given = final_answer(response_passages) if correct and gold.labels else FinalAnswer()
    else:
        given = final_answer(response_passages)
        extracted = ", ".join(given.expressions)
        expected = ", ".join(gold.expressions)
        correct = bool(given.expressions) and _equal(gold.expressions, given.expressions)
    if correct and not _words_agree(_with_currency(gold, answer), _with_currency(given, response)):
        return Grade(False, extracted, expected, "not equal: the words beside the number differ")
    return Grade(correct, extracted, expected, _verdict(correct, extracted, response))


def _verdict(correct: bool, extracted: str, response: str) -> str:
    if extracted:
        return "equal" if correct else "not equal"
    if strip_reasoning(response).strip():
        return "no final answer: it is missing, denied, hedged or contradicted"
    return "no reply: it is empty, or its reasoning is never closed"


def _with_currency(answer: FinalAnswer, text: str) -> FinalAnswer:
    """Add currencies to the answer's labels. They are read from the raw `text`, as normalising removes $ and €."""
    labels = [
        (value, replace(label, currency=currency_of(strip_reasoning(text), value))) for value, label in answer.labels
    ]
    return replace(answer, labels=labels)


def _words_agree(gold: FinalAnswer, given: FinalAnswer) -> bool:
    """Whether each given value has the words that the gold answer has beside that value."""
    for value, label in given.labels:
        # A value in another form, such as a rounded one, may match any of the gold answer's values.
        expected = [gold_label for gold_value, gold_label in gold.labels if gold_value == value]
        expected = expected or [gold_label for _, gold_label in gold.labels]
        if not any(labels_agree(gold_label, label) for gold_label in expected):
            return False
    return True


def _equal(golds: list[str], givens: list[str]) -> bool:
    """Whether two lists of expressions say the same. In a calculation such as 2+3=5, only the result counts.

    Cheap exact rules come first. math-verify is asked only about what remains.
    """
    gold = ", ".join(expression if _VARIABLE.search(expression) else sides(expression)[-1] for expression in golds)
    if len(sides(gold)) == 1:  # the gold answer is no equation
        givens = [_result_of(expression, rounded=is_decimal(gold)) for expression in givens]
    given = ", ".join(givens)
    if not gold or not all(givens):
        return False
    if gold == given:
        return True
    if _differ_unnoticed_by_math_verify(gold, given):
        return False

    gold_values = _possible_values(gold, other=given)
    given_values = _possible_values(given, other=gold)
    if gold_values and given_values:
        return bool(gold_values & given_values) or _is_rounding_of(gold, given) or _is_rounding_of(given, gold)
    is_one_value = len(givens) == 1 and not _VARIABLE.search(re.sub("sqrt|log", "", given))
    if gold_values and not (is_one_value and _BEYOND_ARITHMETIC.search(given)):
        return False
    if len(given) > 2 * len(gold) + _LENGTH_MARGIN or _bracket_depth(given) > _bracket_depth(gold) + _DEPTH_MARGIN:
        return False
    return equivalent(_for_math_verify(gold), _for_math_verify(given))


def _differ_unnoticed_by_math_verify(gold: str, given: str) -> bool:
    """Whether the answers differ in a way that math-verify would miss.

    math-verify ignores the letter case of units, reads a time as a quotient, and drops the base of a numeral.
    """
    if differ_by_unit_case(gold, given):
        return True
    is_time = _TIME.fullmatch(gold) or _TIME.fullmatch(given)
    if is_time and _TIME_PART.findall(gold) != _TIME_PART.findall(given):
        return True
    gold_bases = _BASE.findall(gold)
    given_bases = _BASE.findall(given)
    return bool(gold_bases and given_bases) and gold_bases != given_bases


def _result_of(calculation: str, rounded: bool) -> str:
    """Return the last side of a calculation. Unless a `rounded` value is wanted, prefer the last side before any ≈."""
    calculation = re.sub(r"(?<=\d) ?= ?[a-zA-Z]$", "", calculation)  # 20 = x
    exact = sides(calculation.split(r"\approx")[0])[-1]
    return exact if not rounded and re.search(r"[\d\\]", exact) else sides(calculation)[-1]


def _possible_values(expression: str, other: str) -> set[Fraction]:
    """Return the possible values of a plain number, or an empty set for a formula.

    `other` is the expression that it is compared with. Unless `other` is a percentage too, 10% may mean 10 or 0.1.
    """
    value = parse_number(expression.removesuffix("%").strip())
    if value is None:
        return set()
    return {value, value / 100} if expression.endswith("%") and not other.endswith("%") else {value}


def _is_rounding_of(decimal: str, fraction: str) -> bool:
    """Whether `fraction` is a repeating decimal, and `decimal` is its value rounded to enough places."""
    value = parse_number(decimal)
    exact = parse_number(fraction)
    if value is None or exact is None or not is_decimal(decimal):
        return False
    places = len(decimal.partition(".")[2])
    # A decimal ends only if its denominator divides a power of ten.
    repeats = pow(10, exact.denominator.bit_length(), exact.denominator) != 0
    precise = places >= _SIGNIFICANT_DIGITS and abs(value) * 10**places >= 10 ** (_SIGNIFICANT_DIGITS - 1)
    return repeats and precise and round(exact, places) == value


def _bracket_depth(formula: str) -> int:
    """Return how deeply brackets nest. Each pair of absolute-value bars adds one."""
    return max(accumulate((sign in "({[") - (sign in ")}]") for sign in formula)) + formula.count("|") // 2


def _for_math_verify(formula: str) -> str:
    """Rewrite a formula's numbers, function names and scale words into LaTeX that math-verify reads."""
    if is_decimal(formula):
        return re.sub("[, ]", "", formula)
    formula = re.sub(rf"({DECIMAL})[eE]([-+]?\d+)", r"\1\\times 10^{\2}", formula)
    formula = re.sub(r"(?<![\\a-z])(pi|sin|cos|tan|log|ln)(?![a-z])", r"\\\1 ", formula)
    return re.sub(SCALE, lambda word: rf"\times {SCALES.get(word[0].casefold(), 1)}", formula)
