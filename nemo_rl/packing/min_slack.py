"""The default packer: close each bin with as little room left as can be found."""

from collections.abc import Iterator, Sequence

import numpy as np

from nemo_rl.packing import classic
from nemo_rl.packing.classic import Bins
from nemo_rl.packing.pool import LengthPool

PAIRS_TRIED = 4
REPACKED_SHARE = 0.1  # of the items. With more, a second search mostly repeats the first
# The exact search takes a step per item and bin, and a step grows with the capacity. Within this many
# steps it ends in a few tenths of a second.
EXACT_SEARCH_STEPS = 400_000


def min_slack(lengths: Sequence[int], capacity: int) -> Bins:
    """The best of two slack-minimising searches and the four classic packers.

    It stops at the first result that meets a lower bound, as no other can beat that.
    """
    bound = _lower_bound(lengths, capacity)
    best: Bins = []
    for bins in _candidates(lengths, capacity, bound):
        if not best or len(bins) < len(best):
            best = bins
        if len(best) == bound:
            break
    return best


def _lower_bound(lengths: Sequence[int], capacity: int) -> int:
    """Martello and Toth's L2. For any k up to half a bin, a large item that leaves less room than k
    denies its whole bin to the items of at least k."""
    ranked = np.sort(np.array(lengths, dtype=np.int64))
    volume = np.concatenate([[0], ranked.cumsum()])
    small = int(np.searchsorted(ranked, capacity // 2, side="right"))
    sharing = np.searchsorted(ranked, capacity - ranked[:small], side="right")
    bounds = len(ranked) - sharing - (volume[:small] - volume[sharing]) // capacity
    return int(bounds.max(initial=len(ranked) - small))


def _candidates(lengths: Sequence[int], capacity: int, bound: int) -> Iterator[Bins]:
    yield (bins := _look_ahead(lengths, capacity))
    yield _repacked(bins, lengths, capacity)
    yield classic.first_fit_decreasing(lengths, capacity)
    if len(lengths) * bound * (1 + capacity // 4096) <= EXACT_SEARCH_STEPS:
        yield _subset_sums(lengths, capacity)
    if 2 * max(lengths) > capacity:  # otherwise it is first fit decreasing again
        yield classic.modified_first_fit_decreasing(lengths, capacity)
    yield classic.first_fit_shuffle(lengths, capacity)
    yield classic.concatenative(lengths, capacity)


def _look_ahead(lengths: Sequence[int], capacity: int) -> Bins:
    """Like first fit decreasing, but it avoids leaving a gap that no remaining items can fill."""
    pool = LengthPool(lengths)
    bins = []
    while length := pool.largest(capacity):
        items, room = [pool.take(length)], capacity - length
        while length := pool.largest(room):
            # So many more items must follow to fill the bin; keep room for that many of the smallest.
            followers = -(-room // length) - 1
            if followers and (modest := pool.largest(room - followers * pool.smallest())):
                length = _best_of_pair(pool, modest, room, length) if followers == 1 else modest
            items.append(pool.take(length))
            room -= length
        bins.append(items)
    return bins


def _repacked(bins: Bins, lengths: Sequence[int], capacity: int) -> Bins:
    """Pack the bins that have room once more. In a large input they are few, and often hold the one bin too many."""
    full: Bins = []
    loose: list[int] = []
    for items in bins:
        if sum(map(lengths.__getitem__, items)) == capacity:
            full.append(items)
        else:
            loose += items
    if len(loose) > REPACKED_SHARE * len(lengths):
        return bins
    return full + [[loose[index] for index in items] for items in _look_ahead([lengths[i] for i in loose], capacity)]


def _best_of_pair(pool: LengthPool, first: int, room: int, single: int) -> int:
    """The larger of the two items that best fill `room`, or `single` if that alone does better."""
    best, filled = single, single
    for _ in range(PAIRS_TRIED):
        second = pool.largest(min(room - first, first if pool.count(first) > 1 else first - 1))
        if first + second > filled:
            best, filled = first, first + second
        first = pool.largest(first - 1)
        if filled == room or 2 * first <= filled:
            break
    return best


def _subset_sums(lengths: Sequence[int], capacity: int) -> Bins:
    """Give each bin the largest item left and the subset of the others that fills it best."""
    left = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    bins = []
    while left:
        items = [left.pop(0)]
        room = capacity - lengths[items[0]]
        within_room = (2 << room) - 1
        sums = [1]  # bit s of sums[k] is set if some subset of left[:k] adds up to s
        for index in left:
            if sums[-1] >> room:
                break
            sums.append((sums[-1] | sums[-1] << lengths[index]) & within_room)
        total = sums[-1].bit_length() - 1
        for position in reversed(range(len(sums) - 1)):
            if not sums[position] >> total & 1:
                items.append(left.pop(position))
                total -= lengths[items[-1]]
        bins.append(items)
    return bins
