from itertools import combinations, product

from tests.support.combinations import each_once, pairwise

AXES = ["a", "b", "c"], [1, 2, 3], [False, True], [{}, {"key": 1}]


def test_any_two_values_meet_in_far_fewer_cases_than_the_product():
    cases = pairwise(*AXES)
    assert len(cases) <= 10
    for first, second in combinations(range(len(AXES)), 2):
        met = [(case[first], case[second]) for case in cases]
        assert all(pair in met for pair in product(AXES[first], AXES[second]))


def test_each_value_appears():
    assert each_once("abc", [1, 2]) == [("a", 1), ("b", 2), ("c", 1)]
