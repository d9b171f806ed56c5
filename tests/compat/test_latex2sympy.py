from math_verify import parse

from nemo_rl.compat.latex2sympy import written_arguments


def test_only_the_private_attribute_has_the_written_order_of_a_set():
    formula = parse("$$3, 1, 2$$")[0]
    assert list(written_arguments(formula)) == [3, 1, 2]
    assert list(formula.args) == [1, 2, 3]
