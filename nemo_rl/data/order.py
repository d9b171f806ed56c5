"""Shuffled and joined views of rows. A shuffle is computed one position at a time, and takes no memory per row."""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from hashlib import blake2b
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FEISTEL_ROUNDS = 8


def permuted_index(position: int, count: int, key: str) -> int:
    """Return the entry at `position` of the pseudo-random permutation of range(count) that `key` seeds.

    A Feistel network permutes all numbers of an even bit length. It is applied again until the result is below
    `count` (cycle walking). Resumed runs rely on this order, so it must never change, and uses no library's generator.
    """
    half_bits = ((count - 1).bit_length() + 1) // 2
    half_mask = (1 << half_bits) - 1
    while True:
        left = position >> half_bits
        right = position & half_mask
        for round_index in range(_FEISTEL_ROUNDS):
            noise = int.from_bytes(blake2b(f"{key} {round_index} {right}".encode(), digest_size=8).digest())
            left, right = right, (left + noise) & half_mask
        position = left << half_bits | right
        if position < count:
            return position


class Subset[T](Sequence[T]):
    """A view of some positions of `rows`. With a `key`, the rows are first shuffled with that seed."""

    def __init__(self, rows: Sequence[T], positions: range | NDArray[np.intp], key: str | None = None) -> None:
        self._rows = rows
        self._positions = positions
        self._key = key

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self._rows, self._positions[index], self._key)
        position = int(self._positions[index])
        if self._key is not None:
            position = permuted_index(position, len(self._rows), self._key)
        return self._rows[position]


class Mapped[T](Sequence[T]):
    """A view of `rows` that applies `function` to a row when it is asked for."""

    def __init__(self, rows: Sequence[Any], function: Callable[[Any], T]) -> None:
        self._rows = rows
        self._function = function

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self, range(len(self))[index])
        return self._function(self._rows[index])


class Concatenation[T](Sequence[T]):
    """A view of several sequences of rows, one after the other."""

    def __init__(self, parts: Sequence[Sequence[T]]) -> None:
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        position = range(len(self))[index]  # resolves a negative index, and raises IndexError if out of range
        if isinstance(position, range):
            return Subset(self, position)
        part = bisect_right(self._starts, position) - 1
        return self._parts[part][position - self._starts[part]]
