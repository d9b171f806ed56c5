"""The keys and values of all rows, in preallocated storage with one *slot* for each token.

A row is the list of its tokens' slots. Rows that share a prompt list the same slots, so forking, joining or dropping
rows copies no key, and no row is padded.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.generation.paged.model import DenseModel

SCRATCH_SLOT = 0  # no row has it. The unused rows of a CUDA graph write here
LEAST_SLOTS = 1024
GROWTH = 1.25  # the store grows to this multiple of the slots in use

type Slots = NDArray[np.int64]


class KVStore:
    """Hands out slots. When it has none left, it takes back those that no row lists, and grows if they are few.

    Attributes:
        keys: For each layer, [slots, kv heads, head dim]. So are `values`.
        tokens: The token in each slot.
    """

    def __init__(self, model: DenseModel, live_rows: Callable[[], Iterable[Slots]], on_move: Callable[[], None]):
        """`live_rows` lists the rows that still exist. `on_move` is called before `keys` and `values` are replaced."""
        self._live_rows = live_rows
        self._on_move = on_move
        no_slots = torch.empty(0, model.kv_heads, model.head_dim, dtype=model.dtype, device=model.device)
        self.keys = [no_slots] * len(model.layers)
        self.values = [no_slots] * len(model.layers)
        self.tokens = np.empty(0, np.int64)
        self.bytes_per_slot = 2 * len(model.layers) * model.kv_heads * model.head_dim * model.dtype.itemsize
        self._free: Slots = np.empty(0, np.int64)  # in ascending order
        self._starting_capacity = LEAST_SLOTS

    def allocate(self, tokens: NDArray[np.int64]) -> Slots:
        """Take a slot for each token. A live row must list them by the next call, or they are taken back."""
        count = len(tokens)
        if count > len(self._free):
            self._make_room(count)
        slots = self._free[:count]
        self._free = self._free[count:]
        self.tokens[slots] = tokens
        return slots

    def release(self) -> None:
        """Free all memory. The store will start again at the size that it has needed."""
        if not len(self.keys[0]):
            return
        used = len(self.tokens) - len(self._free)
        self._starting_capacity = max(LEAST_SLOTS, min(len(self.tokens), int(GROWTH * used)))
        self._resize(0)
        self._free = np.empty(0, np.int64)
        if self.keys[0].is_cuda:
            torch.cuda.empty_cache()  # or the policy's process could not have the memory

    def _make_room(self, count: int) -> None:
        is_used = np.zeros(max(1, len(self.tokens)), bool)
        is_used[SCRATCH_SLOT] = True
        for row in self._live_rows():
            is_used[row] = True
        needed = int(is_used.sum()) + count
        # With only a few slots to spare, this search would be repeated at every step.
        if needed * GROWTH**0.5 > len(self.tokens):
            self._grow(int(needed * GROWTH))
        self._free = np.flatnonzero(~np.pad(is_used, (0, len(self.tokens) - len(is_used))))

    def _grow(self, least_capacity: int) -> None:
        """Growing drops the recorded steps, so an empty store goes straight to its starting capacity if it can."""
        if self._starting_capacity > least_capacity:
            with suppress(torch.OutOfMemoryError):  # the policy may have taken the memory since
                self._resize(self._starting_capacity)
                return
        self._resize(least_capacity)

    def _resize(self, capacity: int) -> None:
        self._on_move()
        for by_layer in (self.keys, self.values):
            for index in range(len(by_layer)):  # one at a time, so that only one layer is held twice
                by_layer[index] = _resized(by_layer[index], capacity)
        self.tokens = np.resize(self.tokens, capacity)


def _resized(states: Tensor, capacity: int) -> Tensor:
    resized = states.new_empty(capacity, *states.shape[1:])
    kept = min(capacity, len(states))
    resized[:kept] = states[:kept]
    return resized
