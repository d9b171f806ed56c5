"""The math grader, which is the default reward. `is_correct` is its public function.

`grader.py` compares a response's final answer with the gold answer. The other modules are its stages:

1. `notation.py` normalises LaTeX and Markdown, and parses plain numbers.
2. `expressions.py` separates mathematical expressions from prose.
3. `final_answer.py` picks the expression that is the answer. `qualifiers.py` tells it whether the prose denies or
   hedges that answer.
4. `symbolic.py` compares formulas, and `labels.py` with `units.py` compares the words beside a number.

A policy learns whatever earns reward, so a doubtful answer counts as wrong.
docs/reference/math-grader.md lists the rules.
"""

from nemo_rl.envs.math.grader import is_correct

__all__ = ["is_correct"]
