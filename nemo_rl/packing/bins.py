"""Bin packing by the algorithm's name."""

import operator
from collections.abc import Callable, Iterable, Sequence

from nemo_rl.errors import UserError
from nemo_rl.packing import classic
from nemo_rl.packing.min_slack import min_slack

PACKERS: dict[str, Callable[[Sequence[int], int], classic.Bins]] = {
    "min_slack": min_slack,
    "concatenative": classic.concatenative,
    "first_fit_decreasing": classic.first_fit_decreasing,
    "first_fit_shuffle": classic.first_fit_shuffle,
    "modified_first_fit_decreasing": classic.modified_first_fit_decreasing,
}


def pack(lengths: Iterable[int], capacity: int, algorithm: str = "min_slack") -> list[list[int]]:
    """Group items into bins whose lengths add up to at most `capacity`; return the indices per bin.

    Every index appears once, no bin is empty, and the same input always gives the same bins.
    Raises ValueError for an unknown algorithm, or a length that is negative or fits no bin.
    """
    if algorithm not in PACKERS:
        raise UserError(f"Unknown packing algorithm {algorithm!r}. Choose one of: {', '.join(PACKERS)}.")
    try:
        sizes, capacity = list(map(operator.index, lengths)), operator.index(capacity)
    except TypeError as error:
        raise UserError(f"Lengths and capacity must be whole numbers: {error}.") from None
    if capacity < 1:
        raise UserError(f"The capacity must be at least 1, not {capacity}.")
    if not sizes:
        return []
    if (shortest := min(sizes)) < 0:
        raise UserError(f"Item {sizes.index(shortest)} has the negative length {shortest}.")
    if (longest := max(sizes)) > capacity:
        raise UserError(
            f"Item {sizes.index(longest)} has length {longest}, over the capacity of {capacity}. "
            "Raise the capacity, or shorten or drop the item."
        )
    if shortest > 0:
        return PACKERS[algorithm](sizes, capacity)

    # Items of length zero need no room: each joins the item before it, which keeps the order.
    sized = [index for index, size in enumerate(sizes) if size]
    if not sized:
        return [list(range(len(sizes)))]
    starts = [0, *sized[1:], len(sizes)]
    bins = PACKERS[algorithm]([sizes[index] for index in sized], capacity)
    return [[index for item in items for index in range(starts[item], starts[item + 1])] for items in bins]
