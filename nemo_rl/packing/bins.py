"""Bin packing: grouping items of given lengths into few bins of one capacity.

`pack` is the public entry point, and the planner calls it to fill microbatches. It checks its input and calls one of
the `PACKERS`: four textbook algorithms, or the default `min_slack`. Each packer takes positive lengths that fit the
capacity, and returns the items' indices for each bin. This file imports no torch.
"""

import operator
import random
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from nemo_rl.errors import UserError

type Bins = list[list[int]]

PAIRS_TRIED = 4  # how many pairs `_best_of_pair` tries as the last two items of a bin
# Bins with room are packed again only if they hold at most this share of the items. With more, the second search
# would mostly repeat the first.
REPACKED_SHARE = 0.1
# The subset-sum search takes a step per item and bin, and a step grows with the capacity. Within this many steps it
# ends in a few tenths of a second.
EXACT_SEARCH_STEPS = 400_000


def pack(lengths: Iterable[int], capacity: int, algorithm: str = "min_slack") -> list[list[int]]:
    """Group items into bins whose lengths add up to at most `capacity`.

    Args:
        lengths: The length of each item.
        capacity: The largest total length that a bin can hold.
        algorithm: The bin packer: `min_slack`, `concatenative`, `first_fit_decreasing`, `first_fit_shuffle` or
            `modified_first_fit_decreasing`.

    Returns:
        The indices of the items in each bin. Every index appears once, no bin is empty, and the same input always gives
        the same bins.

    Raises:
        UserError: If the algorithm is unknown, or a length is negative or exceeds the capacity.
    """
    if algorithm not in PACKERS:
        raise UserError(f"Unknown packing algorithm {algorithm!r}. Choose one of: {', '.join(PACKERS)}.")
    try:
        sizes = list(map(operator.index, lengths))
        capacity = operator.index(capacity)
    except TypeError as error:
        raise UserError(f"Lengths and capacity must be whole numbers: {error}.") from None
    if capacity < 1:
        raise UserError(f"The capacity must be at least 1, not {capacity}.")
    if not sizes:
        return []
    shortest = min(sizes)
    longest = max(sizes)
    if shortest < 0:
        raise UserError(f"Item {sizes.index(shortest)} has the negative length {shortest}.")
    if longest > capacity:
        raise UserError(
            f"Item {sizes.index(longest)} has length {longest}, over the capacity of {capacity}. "
            "Raise the capacity, or shorten or drop the item."
        )
    if shortest > 0:
        return PACKERS[algorithm](sizes, capacity)
    if longest == 0:
        return [list(range(len(sizes)))]

    # An item of length zero needs no room. It joins the item before it, which keeps the order.
    nonempty = [index for index, size in enumerate(sizes) if size]
    starts = [0, *nonempty[1:], len(sizes)]
    bins = []
    for positions in PACKERS[algorithm]([sizes[index] for index in nonempty], capacity):
        indices: list[int] = []
        for position in positions:
            indices += range(starts[position], starts[position + 1])
        bins.append(indices)
    return bins


class _LengthPool:
    """The items that a packer has yet to place, looked up by length in about O(log n).

    Items of equal length leave in index order.
    """

    def __init__(self, lengths: Sequence[int]) -> None:
        array = np.array(lengths, dtype=np.int64)
        distinct, counts = np.unique(array, return_counts=True)
        self._sorted_indices: list[int] = array.argsort(kind="stable").tolist()
        # There is one slot for each distinct length, in ascending order. Slot 0 stands for "no item".
        self._lengths: list[int] = [0, *distinct.tolist()]
        self._remaining: list[int] = [0, *counts.tolist()]
        self._ends: list[int] = [0, *counts.cumsum().tolist()]  # where each slot's items end in `_sorted_indices`
        # Union-find: each slot leads to the nearest slot at or below it that still has items.
        self._below = list(range(len(self._lengths)))
        self._last_found_slot = 0
        self._lowest_slot = 0

    def largest(self, limit: int) -> int:
        """The largest remaining length that is at most `limit`, or 0."""
        if limit <= 0:
            return 0
        slot = bisect_right(self._lengths, limit) - 1
        below = self._below
        while below[slot] != slot:
            below[slot] = below[below[slot]]
            slot = below[slot]
        self._last_found_slot = slot
        return self._lengths[slot]

    def smallest(self) -> int:
        """The smallest remaining length. The pool must not be empty."""
        while not self._remaining[self._lowest_slot]:
            self._lowest_slot += 1
        return self._lengths[self._lowest_slot]

    def count(self, length: int) -> int:
        """Count the remaining items of `length`, which must be a length that the pool started with."""
        return self._remaining[self._slot(length)]

    def take(self, length: int) -> int:
        """Remove an item of this length, and return its index."""
        slot = self._slot(length)
        remaining = self._remaining[slot]
        self._remaining[slot] = remaining - 1
        if remaining == 1:
            self._below[slot] -= 1
        return self._sorted_indices[self._ends[slot] - remaining]

    def fill(self, room: int) -> list[int]:
        """Take the largest item that fits the room, until none does. Returns their indices."""
        taken = []
        while length := self.largest(room):
            taken.append(self.take(length))
            room -= length
        return taken

    def _slot(self, length: int) -> int:
        if self._lengths[self._last_found_slot] == length:  # the usual case
            return self._last_found_slot
        return bisect_right(self._lengths, length) - 1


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
    """Put each item, largest first, into the first bin that has room for it."""
    return _fill_new_bins(_LengthPool(lengths), capacity)


def first_fit_shuffle(lengths: Sequence[int], capacity: int) -> Bins:
    """First fit in a shuffled order. The shuffle is fixed, so that a plan can be reproduced."""
    order = list(range(len(lengths)))
    random.Random(0).shuffle(order)
    # First fit leaves at most one bin half empty, which bounds the number of bins.
    leaves = 1 << (2 * sum(lengths) // capacity + 1).bit_length()
    # A binary tree whose leaves are the bins. Each node holds the most room of any bin below it. The root is node 1,
    # and node n has the children 2n and 2n + 1.
    room = [capacity] * (2 * leaves)
    bins: Bins = []
    for index in order:
        length = lengths[index]
        node = 1
        while node < leaves:  # descend to the leftmost bin that has room
            node *= 2
            if room[node] < length:
                node += 1
        if node - leaves == len(bins):
            bins.append([])
        bins[node - leaves].append(index)

        room[node] -= length
        most_room = room[node]
        while node > 1:  # update the ancestors, as far as they change
            if room[node ^ 1] > most_room:  # the sibling
                most_room = room[node ^ 1]
            node //= 2
            if room[node] == most_room:
                break
            room[node] = most_room
    return bins


def modified_first_fit_decreasing(lengths: Sequence[int], capacity: int) -> Bins:
    """Johnson and Garey's variant, which first matches large items with medium and small ones.

    A large item takes more than half of a bin, a medium one more than a third, and a small one more than a sixth.
    """
    pool = _LengthPool(lengths)
    bins: Bins = []
    rooms: list[int] = []
    # Each large item opens a bin.
    while 2 * pool.largest(capacity) > capacity:
        length = pool.largest(capacity)
        bins.append([pool.take(length)])
        rooms.append(capacity - length)

    # Each of these bins gets a medium item, if one fits.
    for bin_index, room in enumerate(rooms):
        length = pool.largest(room)
        if 3 * length > capacity:
            bins[bin_index].append(pool.take(length))
            rooms[bin_index] -= length

    # The others get two small items: the smallest, and the largest that fits beside it.
    small = sorted((length for length in lengths if capacity < 6 * length <= 2 * capacity), reverse=True)
    for bin_index in reversed(range(len(bins))):
        while small and not pool.count(small[-1]):
            small.pop()
        if len(bins[bin_index]) > 1 or not small:
            continue
        first = small[-1]
        second = pool.largest(min(rooms[bin_index] - first, capacity // 3))
        if second > first or (second == first and pool.count(first) > 1):
            for length in (first, second):
                bins[bin_index].append(pool.take(length))
                rooms[bin_index] -= length

    for indices, room in zip(bins, rooms, strict=True):
        indices += pool.fill(room)
    return bins + _fill_new_bins(pool, capacity)


def _fill_new_bins(pool: _LengthPool, capacity: int) -> Bins:
    """Fill one bin at a time, largest item first. This gives the same bins as first fit decreasing."""
    bins = []
    while indices := pool.fill(capacity):
        bins.append(indices)
    return bins


def min_slack(lengths: Sequence[int], capacity: int) -> Bins:
    """The best result of two searches that minimise each bin's unused room, and of the four textbook packers.

    It stops at the first result that meets a lower bound on the number of bins, as no other can beat that.
    """
    bound = _lower_bound(lengths, capacity)
    best: Bins = []
    for bins in _candidate_packings(lengths, capacity, bound):
        if not best or len(bins) < len(best):
            best = bins
        if len(best) == bound:
            break
    return best


def _lower_bound(lengths: Sequence[int], capacity: int) -> int:
    """Martello and Toth's lower bound L2 on the number of bins.

    Take any length k up to half a bin. Items over `capacity - k` share no bin with items of at least k, so the items
    between those two lengths need further bins for their total length.
    """
    ascending = np.sort(np.array(lengths, dtype=np.int64))
    total_before = np.concatenate([[0], ascending.cumsum()])
    num_small = int(np.searchsorted(ascending, capacity // 2, side="right"))
    # Each of the following has an entry for each small item, whose length is k.
    num_sharing = np.searchsorted(ascending, capacity - ascending[:num_small], side="right")
    length_between = total_before[num_sharing] - total_before[:num_small]
    bounds = len(ascending) - num_sharing + -(-length_between // capacity)
    return int(bounds.max(initial=len(ascending) - num_small))


def _candidate_packings(lengths: Sequence[int], capacity: int, bound: int) -> Iterator[Bins]:
    """Yield packings, starting with those that are likeliest to meet the bound."""
    bins = _look_ahead(lengths, capacity)
    yield bins
    yield _repack_unfilled_bins(bins, lengths, capacity)
    yield first_fit_decreasing(lengths, capacity)
    if len(lengths) * bound * (1 + capacity // 4096) <= EXACT_SEARCH_STEPS:
        yield _subset_sums(lengths, capacity)
    if 2 * max(lengths) > capacity:  # otherwise it is first fit decreasing again
        yield modified_first_fit_decreasing(lengths, capacity)
    yield first_fit_shuffle(lengths, capacity)
    yield concatenative(lengths, capacity)


def _look_ahead(lengths: Sequence[int], capacity: int) -> Bins:
    """Like first fit decreasing, but it avoids leaving a gap that no remaining items can fill."""
    pool = _LengthPool(lengths)
    bins = []
    while length := pool.largest(capacity):
        indices = [pool.take(length)]
        room = capacity - length
        while length := pool.largest(room):
            # At least this many more items must follow to fill the bin, so leave room for that many smallest items.
            followers = -(-room // length) - 1
            if followers:
                shorter = pool.largest(room - followers * pool.smallest())
                if shorter:
                    length = _best_of_pair(pool, shorter, room, length) if followers == 1 else shorter
            indices.append(pool.take(length))
            room -= length
        bins.append(indices)
    return bins


def _best_of_pair(pool: _LengthPool, first: int, room: int, single: int) -> int:
    """Choose the length of a bin's next item, by trying a few pairs of items to fill its `room`.

    The pairs' larger length goes down from `first`. Returns the larger length of the best pair, or `single` if one item
    of length `single` fills the room at least as well.
    """
    best = single
    best_total = single
    for _ in range(PAIRS_TRIED):
        second_limit = first if pool.count(first) > 1 else first - 1
        second = pool.largest(min(room - first, second_limit))
        if first + second > best_total:
            best = first
            best_total = first + second
        first = pool.largest(first - 1)
        if best_total == room or 2 * first <= best_total:
            break
    return best


def _repack_unfilled_bins(bins: Bins, lengths: Sequence[int], capacity: int) -> Bins:
    """Pack the bins that have room once more. In a large input they are few, and this often saves a bin."""
    result: Bins = []
    loose: list[int] = []
    for indices in bins:
        if sum(map(lengths.__getitem__, indices)) == capacity:
            result.append(indices)
        else:
            loose += indices
    if len(loose) > REPACKED_SHARE * len(lengths):
        return bins
    for positions in _look_ahead([lengths[index] for index in loose], capacity):
        result.append([loose[position] for position in positions])
    return result


def _subset_sums(lengths: Sequence[int], capacity: int) -> Bins:
    """Give each bin the largest remaining item, and the subset of the others that fills it best."""
    remaining = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    bins = []
    while remaining:
        indices = [remaining.pop(0)]
        room = capacity - lengths[indices[0]]
        within_room = (2 << room) - 1  # a mask of the bits 0 to `room`
        sums = [1]  # bit s of sums[k] is set if some subset of remaining[:k] adds up to s
        for index in remaining:
            if sums[-1] >> room:  # the bin can be filled exactly
                break
            sums.append((sums[-1] | (sums[-1] << lengths[index])) & within_room)
        # Walk back from the best total, and take each item without which the total cannot be reached.
        total = sums[-1].bit_length() - 1
        for position in reversed(range(len(sums) - 1)):
            if not (sums[position] >> total) & 1:
                indices.append(remaining.pop(position))
                total -= lengths[indices[-1]]
        bins.append(indices)
    return bins


PACKERS: dict[str, Callable[[Sequence[int], int], Bins]] = {
    "min_slack": min_slack,
    "concatenative": concatenative,
    "first_fit_decreasing": first_fit_decreasing,
    "first_fit_shuffle": first_fit_shuffle,
    "modified_first_fit_decreasing": modified_first_fit_decreasing,
}
