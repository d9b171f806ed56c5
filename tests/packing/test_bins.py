import random

import numpy as np
import pytest

from nemo_rl.packing import pack
from nemo_rl.packing.bins import PACKERS, _lower_bound

CLASSIC = [name for name in PACKERS if name != "min_slack"]


def instances(count, most=80):
    for seed in range(count):
        rng = random.Random(seed)
        capacity = rng.choice([1, 7, 10, 60, 1000, 10**6])
        low, high = sorted(rng.randint(1, capacity) for _ in range(2))
        yield [rng.randint(rng.choice([1, low]), high) for _ in range(rng.randint(1, most))], capacity


def plain_first_fit(lengths, capacity, order, bins=()):
    bins = [list(items) for items in bins]
    for index in order:
        home = next((b for b in bins if sum(lengths[i] for i in b) + lengths[index] <= capacity), None)
        bins.append([index]) if home is None else home.append(index)
    return bins


def plain_modified_first_fit(lengths, capacity):
    left = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    bins = [[left.pop(0)] for _ in range(sum(2 * length > capacity for length in lengths))]

    def room(items):
        return capacity - sum(lengths[index] for index in items)

    def move_largest(items, candidates):
        if fitting := [index for index in candidates if index in left and lengths[index] <= room(items)]:
            items.append(fitting[0])
            left.remove(fitting[0])

    for items in bins:
        move_largest(items, [index for index in left if 3 * lengths[index] > capacity])
    for items in reversed([items for items in bins if len(items) == 1]):
        small = [index for index in left if capacity < 6 * lengths[index] <= 2 * capacity]
        if len(small) > 1 and lengths[small[-1]] + lengths[small[-2]] <= room(items):
            move_largest(items, small[-1:])
            move_largest(items, small)
    return plain_first_fit(lengths, capacity, left, bins)


def fewest_bins(lengths, capacity, loads=()):
    if not lengths:
        return len(loads)
    first, rest = lengths[0], lengths[1:]
    options = [(*loads[:i], load + first, *loads[i + 1 :]) for i, load in enumerate(loads) if load + first <= capacity]
    return min(fewest_bins(rest, capacity, option) for option in [*options, (*loads, first)])


@pytest.mark.parametrize("algorithm", PACKERS)
def test_every_item_lands_once_in_a_bin_that_holds_it(algorithm):
    for lengths, capacity in instances(300):
        lengths[::9] = [0] * len(lengths[::9])
        bins = pack(lengths, capacity, algorithm)
        assert sorted(index for items in bins for index in items) == list(range(len(lengths)))
        assert all(items and sum(lengths[index] for index in items) <= capacity for items in bins)
        assert bins == pack(lengths, capacity, algorithm)


def test_the_classic_packers_equal_their_textbook_forms():
    for lengths, capacity in instances(300):
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        assert pack(lengths, capacity, "first_fit_decreasing") == plain_first_fit(lengths, capacity, order)
        order = list(range(len(lengths)))
        random.Random(0).shuffle(order)
        assert pack(lengths, capacity, "first_fit_shuffle") == plain_first_fit(lengths, capacity, order)
        ours, plain = pack(lengths, capacity, CLASSIC[3]), plain_modified_first_fit(lengths, capacity)
        assert [[lengths[i] for i in items] for items in ours] == [[lengths[i] for i in items] for items in plain]
    assert pack([6, 0, 5, 4, 2, 8], 10, "concatenative") == [[0, 1], [2, 3], [4, 5]]


def test_the_default_is_never_worse_than_a_classic_packer():
    for lengths, capacity in [*instances(500), *instances(20, most=3000)]:
        assert len(pack(lengths, capacity)) <= min(len(pack(lengths, capacity, name)) for name in CLASSIC)


@pytest.mark.parametrize("copies", [1, 500])
def test_the_default_solves_the_worst_case_of_first_fit_decreasing(copies):
    lengths = ([51] * 6 + [27] * 6 + [26] * 6 + [23] * 12) * copies
    assert len(pack(lengths, 100, "first_fit_decreasing")) == 11 * copies
    assert len(pack(lengths, 100)) == 9 * copies


def test_the_default_gains_where_the_classic_packers_leave_room():
    lengths = np.random.default_rng(0).integers(4096 // 6, 4096 // 3, 5000)
    assert len(pack(lengths, 4096)) < 0.96 * min(len(pack(lengths, 4096, name)) for name in CLASSIC)


def test_the_lower_bound_never_exceeds_the_optimum():
    for lengths, capacity in instances(300, most=7):
        assert -(-sum(lengths) // capacity) <= _lower_bound(lengths, capacity) <= fewest_bins(lengths, capacity)


@pytest.mark.parametrize("algorithm", PACKERS)
def test_capacity_is_a_hard_limit(algorithm):
    assert len(pack([6] * 5, 10, algorithm)) == 5
    assert pack([], 10, algorithm) == []
    with pytest.raises(ValueError, match="Item 1 has length 11, over the capacity of 10"):
        pack([3, 11], 10, algorithm)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(([1], 0), "at least 1"), (([-1], 5), "negative"), (([1.5], 5), "whole"), (([1], 5, "best"), "min_slack")],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        pack(*arguments)


@pytest.mark.slow
def test_a_million_lengths_meet_the_bound_without_the_classic_packers(monkeypatch):
    lengths = (4096 * np.random.default_rng(0).lognormal(np.log(1 / 8), 0.8, 10**6)).clip(1, 4096).astype(int).tolist()
    monkeypatch.delattr("nemo_rl.packing.bins.first_fit_decreasing")  # the first of them that it would try
    bins = pack(lengths, 4096)
    assert len(bins) == -(-sum(lengths) // 4096) and max(sum(lengths[i] for i in indices) for indices in bins) == 4096
    assert sorted(index for indices in bins for index in indices) == list(range(10**6))
