"""Choosing a few combinations of a test's parameters, in place of their full product."""

from itertools import combinations, product


def pairwise(*axes):
    """Tuples with one value of each axis, in which any two values of different axes meet at least once."""
    candidates = list(product(*(range(len(axis)) for axis in axes)))
    pairs = {candidate: set(combinations(enumerate(candidate), 2)) for candidate in candidates}
    missing = set().union(*pairs.values())
    chosen = []
    while missing:
        best = max(candidates, key=lambda candidate: len(pairs[candidate] & missing))
        missing -= pairs[best]
        chosen.append(tuple(list(axis)[index] for axis, index in zip(axes, best, strict=True)))
    return chosen


def each_once(*axes):
    """Tuples with one value of each axis, in which every value appears. For axes that do not affect each other."""
    axes = [list(axis) for axis in axes]
    return [tuple(axis[index % len(axis)] for axis in axes) for index in range(max(map(len, axes)))]
