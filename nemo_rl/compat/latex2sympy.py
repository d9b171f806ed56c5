"""A private attribute of latex2sympy2_extended 1.11, the parser that math-verify uses."""

from typing import Any


def written_arguments(formula: Any) -> Any:
    """Return the arguments of a parsed SymPy formula, in the order in which they were written.

    The parser reads "2, 1" as a set, although it may be meant as a tuple. SymPy sorts a set's `args`, and the written
    order is kept only in `_unsorted_args`.
    """
    return getattr(formula, "_unsorted_args", formula.args)
