"""The items that a packer has yet to place."""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np


class LengthPool:
    """Items by length, with about O(log n) look-ups. Equal lengths leave in index order."""

    def __init__(self, lengths: Sequence[int]) -> None:
        array = np.array(lengths, dtype=np.int64)
        distinct, counts = np.unique(array, return_counts=True)
        self._order: list[int] = array.argsort(kind="stable").tolist()
        # One slot per distinct length, ascending. Slot 0 stands for "none".
        self._lengths: list[int] = [0, *distinct.tolist()]
        self._left: list[int] = [0, *counts.tolist()]
        self._ends: list[int] = [0, *counts.cumsum().tolist()]  # of each slot's items in the order
        # Union-find: each slot leads to the nearest one at or below it that still has items.
        self._below = list(range(len(self._lengths)))
        self._found = 0
        self._lowest = 0

    def largest(self, limit: int) -> int:
        """The largest length left that is at most `limit`, or 0."""
        if limit <= 0:
            return 0
        slot, below = bisect_right(self._lengths, limit) - 1, self._below
        while below[slot] != slot:
            below[slot] = below[below[slot]]
            slot = below[slot]
        self._found = slot
        return self._lengths[slot]

    def smallest(self) -> int:
        """The smallest length left. The pool must not be empty."""
        while not self._left[self._lowest]:
            self._lowest += 1
        return self._lengths[self._lowest]

    def count(self, length: int) -> int:
        """Count the items left of `length`, which must be a length that the pool started with."""
        return self._left[self._slot(length)]

    def take(self, length: int) -> int:
        """Remove an item of this length and return its index."""
        slot = self._slot(length)
        left = self._left[slot]
        self._left[slot] = left - 1
        if left == 1:
            self._below[slot] -= 1
        return self._order[self._ends[slot] - left]

    def fill(self, room: int) -> list[int]:
        """Take the largest item that fits, until none does."""
        taken = []
        while length := self.largest(room):
            taken.append(self.take(length))
            room -= length
        return taken

    def _slot(self, length: int) -> int:
        if self._lengths[self._found] == length:  # usually the one just looked up
            return self._found
        return bisect_right(self._lengths, length) - 1
