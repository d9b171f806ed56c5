"""The four textbook packers. Each takes positive lengths that fit, and returns indices per bin."""

import random
from collections.abc import Sequence

from nemo_rl.packing.pool import LengthPool

type Bins = list[list[int]]


def concatenative(lengths: Sequence[int], capacity: int) -> Bins:
    """Keep the order, and open a new bin when the next item does not fit."""
    bins: Bins = []
    room = 0
    for index, length in enumerate(lengths):
        if length > room:
            bins.append([])
            room = capacity
        bins[-1].append(index)
        room -= length
    return bins


def first_fit_decreasing(lengths: Sequence[int], capacity: int) -> Bins:
    return _fill_new_bins(LengthPool(lengths), capacity)


def first_fit_shuffle(lengths: Sequence[int], capacity: int) -> Bins:
    """First fit in a shuffled order. The shuffle is fixed, so that a plan can be reproduced."""
    order = list(range(len(lengths)))
    random.Random(0).shuffle(order)
    # First fit leaves at most one bin half empty, which bounds the number of bins.
    leaves = 1 << (2 * sum(lengths) // capacity + 1).bit_length()
    room = [capacity] * (2 * leaves)  # a binary tree: each node holds the most room of any bin below it
    bins: Bins = []
    for index in order:
        length, node = lengths[index], 1
        while node < leaves:
            node *= 2
            if room[node] < length:
                node += 1
        if node - leaves == len(bins):
            bins.append([])
        bins[node - leaves].append(index)
        most = room[node] = room[node] - length
        while node > 1:
            if room[node ^ 1] > most:
                most = room[node ^ 1]
            node //= 2
            if room[node] == most:
                break
            room[node] = most
    return bins


def modified_first_fit_decreasing(lengths: Sequence[int], capacity: int) -> Bins:
    """Johnson and Garey's variant, which first matches items over half a bin with medium and small ones."""
    pool = LengthPool(lengths)
    bins: Bins = []
    rooms: list[int] = []
    while (length := pool.largest(capacity)) * 2 > capacity:
        bins.append([pool.take(length)])
        rooms.append(capacity - length)

    for number, room in enumerate(rooms):  # one item over a third of a bin, where one fits
        if (length := pool.largest(room)) * 3 > capacity:
            bins[number].append(pool.take(length))
            rooms[number] -= length

    small = sorted((length for length in lengths if capacity < 6 * length <= 2 * capacity), reverse=True)
    for number in reversed(range(len(bins))):  # elsewhere two items of a sixth to a third of a bin
        while small and not pool.count(small[-1]):
            small.pop()
        if len(bins[number]) > 1 or not small:
            continue
        first = small[-1]
        second = pool.largest(min(rooms[number] - first, capacity // 3))
        if second > first or (second == first and pool.count(first) > 1):
            for length in (first, second):
                bins[number].append(pool.take(length))
                rooms[number] -= length

    for items, room in zip(bins, rooms, strict=True):
        items += pool.fill(room)
    return bins + _fill_new_bins(pool, capacity)


def _fill_new_bins(pool: LengthPool, capacity: int) -> Bins:
    """Filling one bin at a time, largest item first, gives the bins of first fit decreasing."""
    bins = []
    while items := pool.fill(capacity):
        bins.append(items)
    return bins
