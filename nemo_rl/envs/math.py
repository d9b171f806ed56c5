"""The math grader."""

import json
import logging
import re
import subprocess
import sys
import threading
from fractions import Fraction
from typing import Any

import sympy
from math_verify import parse, verify

__all__ = ["is_correct"]

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKER = re.compile(
    r"""
      <answer> (?= (?P<tagged>[^<]{1,500}) </answer>)
    | \#{4} (?= [ \t]* (?: (?!\d+[.)]\ +[\w*])[^\sA-Za-z\#*] | \S.{0,500}\s*\Z))  # but not a Markdown heading
    | ^A: | (?i:\banswer) (?: (?P<sentence>\ is\b):? | \**:)
    """,
    re.MULTILINE | re.VERBOSE,
)
_DISPLAY = re.compile(r"\$\$(.+?)\$\$|\\\[(.+?)\\\]", re.DOTALL)
_AFTERTHOUGHT = re.compile(r"\n|\.\s+[A-Z]|,?\s(?:because|since|which)\s")
# What may follow a number that is the whole answer: a unit or a remark, but no word that computes or hedges.
_REMARK = re.compile(r"!*$|\s*=|,?\s+(?!(?:or|and|to|plus|minus|times|divided|over|pi|sqrt)\b)[A-Za-z]{2}")
_TEXT = re.compile(r"\\text\w*\{([^{}]*)\}")
_NUMBER = re.compile(r"(-?)\\?\$?\s?(-?(?:[1-9]\d{0,2}(?:,\d{3}){1,30}|\d{1,100})(?:\.\d{1,100})?)\$?\.?")
_WORD = re.compile(r"(?<![\\A-Za-z{])[A-Za-z]{3,}|\$|\\[(\[]")
# Only the end of a response that marks no answer is searched.
_TAIL = 2000
_MARKS = 10  # and only the last so many boxes and markers
_SUBPROCESS_SECONDS = 60

# It warns of every answer that runs out of time, and quotes it whole.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def is_correct(response: str, answer: str) -> bool:
    """Whether the final answer of `response` equals `answer`.

    The final answer is the last `\\boxed{}`, else what follows the last marker (`####`, `A:`, `Answer:`,
    `answer is`, `<answer>`), else the last expression. `answer` is found in the same way, so it may be a
    worked solution. A sum or product left unevaluated does not count as its value. Any thread may call this.
    """
    gold, _ = _final_answer(str(answer), numeric=False)
    given, marked = _final_answer(response, numeric=_number(gold) is not None)
    if not gold or not given:
        return False
    if _bare(gold) == _bare(given):
        return True
    if re.fullmatch(r"[^\W\d]{2,}( [^\W\d]+)*", _bare(gold)):  # math-verify would multiply the letters
        return _bare(gold).casefold() == _bare(given).rstrip("!").casefold()
    gold_number, given_number = _number(gold), _number(given)
    if gold_number is not None and given_number is not None:
        return gold_number == given_number
    if threading.current_thread() is threading.main_thread():
        return _equivalent(gold, given, marked)
    # math-verify 0.9 limits its time by a signal, which only a main thread can receive.
    command = [sys.executable, "-P", __file__]
    try:
        done = subprocess.run(
            command, input=json.dumps([gold, given, marked]), capture_output=True, text=True, check=True,
            timeout=_SUBPROCESS_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return False
    return done.stdout.strip() == "True"


def _final_answer(text: str, numeric: bool) -> tuple[str, bool]:
    """The text that holds the final answer, and whether it was marked as such."""
    for box in reversed(list(_BOX.finditer(text))[-_MARKS:]):
        if content := _braced(text, box.end()):
            return content, True
    for marker in reversed(list(_MARKER.finditer(text))[-_MARKS:]):
        rest = (marker["tagged"] or text[marker.end() :]).replace("**", "").strip(" \t\r\n*:")
        if display := _DISPLAY.match(rest[:_TAIL]):
            return (display[1] or display[2]).strip(), True
        sentence = _AFTERTHOUGHT.split(rest[:_TAIL])[0].strip(" \t\r*")
        if (number := _NUMBER.match(sentence)) and _REMARK.match(sentence, number.end()):
            return number[0], True
        if numeric and not marker["sentence"] and re.match(r"[A-Za-z']+ [A-Za-z]", sentence):
            sentence = rest[-_TAIL:]  # the label of a worked solution, whose answer comes last
        if re.search(r"\d" if numeric else r"\S", sentence):
            return sentence, True
    return text.strip()[-_TAIL:], False


def _braced(text: str, start: int) -> str:
    depth = 1
    for end in range(start, len(text)):
        depth += (text[end] == "{") - (text[end] == "}")
        if depth == 0:
            return text[start:end].strip()
    return ""


def _bare(text: str) -> str:
    return _TEXT.sub(r"\1", text).rstrip(".").removesuffix("%").rstrip("\\ ")


def _number(text: str) -> Fraction | None:
    if match := _NUMBER.fullmatch(text):
        return Fraction(match[2].replace(",", "")) * (-1 if match[1] else 1)
    return None


def _equivalent(gold: str, given: str, marked: bool) -> bool:
    candidates = _parse(given, marked)
    # Otherwise repeating "23 + 45" from the question would earn the reward for 68.
    if _number(gold) is not None and any(map(_is_unfinished, candidates)):
        return False
    return verify(_parse(gold, marked=True), candidates)


def _is_unfinished(expression: Any) -> bool:
    """Whether it is plain numbers that have yet to be added or multiplied."""
    if isinstance(expression, sympy.factorial):
        return True
    if not isinstance(expression, sympy.Add | sympy.Mul):
        return False
    leaves = [node for node in sympy.preorder_traversal(expression) if not (node.is_Add or node.is_Mul)]
    return all(leaf.is_Integer or leaf.is_Float for leaf in leaves)


def _parse(text: str, marked: bool) -> list[Any]:
    if _number(text) is not None:
        return parse(re.sub(r"[\\$,\s]", "", text).rstrip("."))
    # math-verify finds LaTeX only between delimiters, which a bare formula lacks.
    if not _WORD.search(text) and (marked or "\\" in text):
        return parse(f"\\boxed{{{text.rstrip('.')}}}")
    return parse(text)


if __name__ == "__main__":
    print(_equivalent(*json.load(sys.stdin)))
