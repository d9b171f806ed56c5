"""Comparing two LaTeX formulas with math-verify and SymPy. The grader asks here only if simpler rules cannot decide.

math-verify 0.9 limits its time with a signal, which only a main thread can receive. So for any other thread the
comparison runs in a child process, which is this module run as a script.
"""

import atexit
import logging
import os
import threading
from contextlib import suppress
from dataclasses import replace
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from nemo_rl.compat.latex2sympy import written_arguments
from nemo_rl.runtime.children import ChildProcess, ChildTimedOut, init_child_process

_TIMEOUT_SECONDS = 5  # for each stage: parsing, evaluating and verifying
_CHILD_TIMEOUT_SECONDS = 60  # for a whole comparison in a child process, including its start
_MAX_DIGITS = 100_000  # a number with more digits is not evaluated
_PRECISION_DIGITS = 50  # significant digits to which formulas are evaluated
# Relative tolerances: where one side has a decimal, and where both are exact.
_DECIMAL_TOLERANCE = 1e-5
_EXACT_TOLERANCE = 1e-40
# By default math-verify takes any text after a formula for a unit, and drops it, even "million".
_LATEX = LatexExtractionConfig(normalization_config=replace(LatexExtractionConfig().normalization_config, units=False))

# math-verify warns of every answer that runs out of time, and quotes it whole.
logging.getLogger("math_verify").setLevel(logging.ERROR)

# Child processes are reused, because each takes about a second to import SymPy.
_idle_processes: list[ChildProcess] = []


def equivalent(gold: str, given: str) -> bool:
    """Whether two LaTeX formulas have the same value. Any thread may call this."""
    if threading.current_thread() is threading.main_thread():
        return _compare(gold, given)
    process = _take_idle_process() or ChildProcess(__name__)
    try:
        is_equal = process.ask((gold, given), _CHILD_TIMEOUT_SECONDS)
    except ChildTimedOut:
        return False
    _idle_processes.append(process)
    return bool(is_equal)


def end_idle_processes() -> None:
    """End the child processes that `equivalent` has kept for later calls."""
    while process := _take_idle_process():
        process.end()


atexit.register(end_idle_processes)
os.register_at_fork(after_in_child=_idle_processes.clear)  # a fork must not share its parent's connections


def _take_idle_process() -> ChildProcess | None:
    with suppress(IndexError):
        while True:
            process = _idle_processes.pop()  # atomic, so no two threads get the same process
            if process.alive:
                return process
    return None


def _compare(gold_latex: str, given_latex: str) -> bool:
    gold = _parse(gold_latex)
    given = _parse(given_latex)
    if gold is None or given is None:
        return False
    # Otherwise repeating "23 + 45" from the question would earn the reward for 68.
    if isinstance(gold, sympy.Number) and _is_unfinished(given):
        return False
    try:
        if not timeout(_TIMEOUT_SECONDS)(_values_agree)(gold, given):
            return False
    except (TimeoutException, Exception):  # sympy raises errors of many kinds for formulas without a value
        return False
    return bool(verify(gold, given, timeout_seconds=_TIMEOUT_SECONDS))


def _parse(latex: str) -> Any:
    parsed = parse(f"$${latex}$$", [_LATEX], "no_fallback", "first_match", parsing_timeout=_TIMEOUT_SECONDS)
    return parsed[0] if parsed else None


def _is_unfinished(expression: Any) -> bool:
    """Whether the expression is plain numbers that have yet to be added or multiplied."""
    if isinstance(expression, sympy.factorial):
        return True
    if not isinstance(expression, sympy.Add | sympy.Mul):
        return False
    leaves = [node for node in sympy.preorder_traversal(expression) if not (node.is_Add or node.is_Mul)]
    return all(leaf.is_Integer or leaf.is_Float for leaf in leaves)


def _values_agree(gold: Any, given: Any) -> bool:
    """Whether the numbers in two formulas agree to a relative tolerance.

    math-verify alone would take all tiny numbers as equal.
    Returns True where the numbers cannot be compared, which leaves the decision to math-verify.
    """
    gold_scalars = _scalars(gold)
    given_scalars = _scalars(given)
    if any(map(_is_too_large, given_scalars)):
        return gold == given
    if len(gold_scalars) != len(given_scalars):
        return True
    all_scalars = gold_scalars + given_scalars
    tolerance = _DECIMAL_TOLERANCE if any(scalar.has(sympy.Float) for scalar in all_scalars) else _EXACT_TOLERANCE

    # Evaluate both formulas at one arbitrary point. Variables that differ only in letter case get the same value.
    symbols = sorted({symbol for scalar in all_scalars for symbol in scalar.free_symbols}, key=str)
    names = sorted({str(symbol).lower() for symbol in symbols})
    point = {symbol: sympy.Rational(17 + 6 * names.index(str(symbol).lower()), 13) for symbol in symbols}
    expected = [scalar.subs(point).doit().evalf(_PRECISION_DIGITS) for scalar in gold_scalars]
    found = [scalar.subs(point).doit().evalf(_PRECISION_DIGITS) for scalar in given_scalars]
    if not all(value.is_number and value.is_finite for value in expected + found):
        return True
    if not isinstance(gold, sympy.Tuple | sympy.Interval | sympy.MatrixBase):  # so the order does not matter
        expected.sort(key=lambda value: value.as_real_imag())
        found.sort(key=lambda value: value.as_real_imag())
    return all(
        abs(gold_value - given_value) <= tolerance * abs(gold_value)
        for gold_value, given_value in zip(expected, found, strict=True)
    )


def _scalars(formula: Any) -> list[Any]:
    """Return the scalar expressions in a formula.

    These are the formula itself, the finite entries of a tuple, set, interval or matrix, or the constants that a
    variable is compared with.
    """
    if isinstance(formula, sympy.MatrixBase):
        return list(formula)
    if isinstance(formula, sympy.Expr):
        return [] if formula in (sympy.oo, -sympy.oo) else [formula]
    if isinstance(formula, sympy.Rel):
        solved = any(side.is_Symbol for side in formula.args)
        return [side for side in formula.args if solved and not side.free_symbols]
    return [scalar for part in written_arguments(formula) for scalar in _scalars(part)]


def _is_too_large(scalar: Any) -> bool:
    """Whether the scalar holds a power, a factorial or a binomial that would take too long to work out."""
    for node in sympy.postorder_traversal(scalar):  # inner ones first, so that each size is cheap to find
        if isinstance(node, sympy.Pow | sympy.exp | sympy.factorial | sympy.binomial) and node.is_number:
            base = abs(node.args[0].evalf())
            exponent = abs(node.args[-1].evalf())  # n! is at most n^n, and "n choose k" at most n^k
            if base.is_positive and exponent * abs(sympy.log(base, 10)) > _MAX_DIGITS:
                return True
    return False


def _main() -> None:
    parent = init_child_process()
    with suppress(EOFError, ConnectionError):
        while True:
            parent.send(_compare(*parent.receive()))


if __name__ == "__main__":
    _main()
