"""Comparing two formulas with math-verify. Run as a script, it compares the JSON pair on its standard input."""

import json
import logging
import subprocess
import sys
import threading
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

_SECONDS = 5
_SUBPROCESS_SECONDS = 60
_MOST_DIGITS = 100_000
_DIGITS = 50
_ROUNDED = 1e-5  # the relative error that a decimal may have
_EXACT = 1e-40
# Left to itself, math-verify drops whatever text follows a formula as its unit, "million" included.
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))

# It warns of every answer that runs out of time, and quotes it whole.
logging.getLogger("math_verify").setLevel(logging.ERROR)


def equivalent(gold: str, given: str) -> bool:
    """Whether two LaTeX formulas have the same value. Any thread may call this."""
    if threading.current_thread() is threading.main_thread():
        return _compare(gold, given)
    # math-verify 0.9 limits its time by a signal, which only a main thread can receive.
    try:
        done = subprocess.run(
            [sys.executable, "-P", __file__], input=json.dumps([gold, given]), capture_output=True, text=True,
            check=True, timeout=_SUBPROCESS_SECONDS,
        )  # fmt: skip
    except subprocess.TimeoutExpired:
        return False
    return done.stdout.strip() == "True"


def _compare(gold_latex: str, given_latex: str) -> bool:
    gold, given = _parse(gold_latex), _parse(given_latex)
    if gold is None or given is None:
        return False
    # Otherwise repeating "23 + 45" from the question would earn the reward for 68.
    if isinstance(gold, sympy.Number) and _is_unfinished(given):
        return False
    try:
        if not timeout(_SECONDS)(_values_agree)(gold, given):
            return False
    except (TimeoutException, Exception):  # sympy raises errors of many kinds for formulas without a value
        return False
    return bool(verify(gold, given, timeout_seconds=_SECONDS))


def _parse(latex: str) -> Any:
    parsed = parse(f"$${latex}$$", [_LATEX], "no_fallback", "first_match", parsing_timeout=_SECONDS)
    return parsed[0] if parsed else None


def _is_unfinished(expression: Any) -> bool:
    """Whether it is plain numbers that have yet to be added or multiplied."""
    if isinstance(expression, sympy.factorial):
        return True
    if not isinstance(expression, sympy.Add | sympy.Mul):
        return False
    leaves = [node for node in sympy.preorder_traversal(expression) if not (node.is_Add or node.is_Mul)]
    return all(leaf.is_Integer or leaf.is_Float for leaf in leaves)


def _values_agree(gold: Any, given: Any) -> bool:
    """Whether the numbers in the two are close for their size. To math-verify all tiny numbers are equal."""
    golds, givens = _scalars(gold), _scalars(given)
    if any(map(_is_vast, givens)):
        return gold == given
    if len(golds) != len(givens):
        return True  # they differ in form, which math-verify judges
    tolerance = _ROUNDED if any(scalar.has(sympy.Float) for scalar in golds + givens) else _EXACT
    symbols = sorted({symbol for scalar in golds + givens for symbol in scalar.free_symbols}, key=str)
    names = sorted({str(symbol).lower() for symbol in symbols})
    point = {symbol: sympy.Rational(17 + 6 * names.index(str(symbol).lower()), 13) for symbol in symbols}
    expected, found = ([scalar.subs(point).doit().evalf(_DIGITS) for scalar in side] for side in (golds, givens))
    if not all(value.is_number and value.is_finite for value in expected + found):
        return True
    if not isinstance(gold, sympy.Tuple | sympy.Interval | sympy.MatrixBase):
        expected, found = (sorted(values, key=lambda value: value.as_real_imag()) for values in (expected, found))
    return all(abs(one - other) <= tolerance * abs(one) for one, other in zip(expected, found, strict=True))


def _scalars(formula: Any) -> list[Any]:
    """The finite entries of a tuple, set, interval or matrix, and the constants that a variable is compared with."""
    if isinstance(formula, sympy.MatrixBase):
        return list(formula)
    if isinstance(formula, sympy.Expr):
        return [] if formula in (sympy.oo, -sympy.oo) else [formula]
    if isinstance(formula, sympy.Rel):
        solved = any(side.is_Symbol for side in formula.args)
        return [side for side in formula.args if solved and not side.free_symbols]
    return [scalar for part in getattr(formula, "_unsorted_args", formula.args) for scalar in _scalars(part)]


def _is_vast(scalar: Any) -> bool:
    """Whether it holds a power, a factorial or a binomial that would take too long to work out."""
    for node in sympy.postorder_traversal(scalar):  # inner ones first, so that each size is cheap to find
        if isinstance(node, sympy.Pow | sympy.exp | sympy.factorial | sympy.binomial) and node.is_number:
            base, count = (abs(argument.evalf()) for argument in (node.args[0], node.args[-1]))
            if base.is_positive and count * abs(sympy.log(base, 10)) > _MOST_DIGITS:
                return True
    return False


if __name__ == "__main__":
    print(_compare(*json.load(sys.stdin)))
