"""What SFT trains on, and the joining of documents into windows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray

from nemo_rl.batch import Batch

_START = -1  # in place of a weight: nothing predicts the first token of a sequence
_TOKEN = np.dtype([("id", "<i4"), ("weight", "<f4")])


@dataclass(frozen=True)
class Example:
    """One unit of a global batch. A row is one sequence; a window or a pre-made pack may be several."""

    tokens: NDArray[np.void]  # ids, each with the weight of its loss

    @classmethod
    def of(cls, ids: Sequence[int], weights: Sequence[float], starts: Sequence[int] = (0,)) -> Self:
        tokens = np.empty(len(ids), _TOKEN)
        tokens["id"], tokens["weight"] = ids, weights
        if len(tokens):
            tokens["weight"][list(starts)] = _START
        return cls(tokens)

    @classmethod
    def from_bytes(cls, record: bytes) -> Self:
        return cls(np.frombuffer(record, _TOKEN))

    @classmethod
    def joined(cls, examples: Sequence["Example"]) -> Self:
        return cls(np.concatenate([example.tokens for example in examples]))

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def ids(self) -> NDArray[np.int32]:
        return self.tokens["id"]

    @property
    def mask(self) -> NDArray[np.bool_]:
        return self.tokens["weight"] > 0

    @property
    def offsets(self) -> NDArray[np.int64]:
        """[sequences + 1]"""
        return np.append(np.flatnonzero(self.tokens["weight"] == _START), len(self))

    @property
    def longest(self) -> int:
        return int(np.diff(self.offsets).max())

    def sequences(self) -> list["Example"]:
        return [Example(self.tokens[start:end]) for start, end in pairwise(self.offsets)]


def to_batch(examples: Sequence[Example]) -> Batch:
    """Join examples into a batch, whose column `scale` has the loss weights that the rows give their targets."""
    whole = Example.joined(examples)
    tokens, mask, offsets = map(torch.from_numpy, (whole.ids.astype(np.int64), whole.mask, whole.offsets))
    return Batch(tokens, mask, offsets, {"scale": torch.from_numpy(whole.tokens["weight"][whole.mask])})


class Windows:
    """Joins documents and cuts them into windows of one size. With `masking`, each document, and each piece of
    one, is a sequence of its own; without, a window is one sequence."""

    def __init__(self, size: int, masking: bool) -> None:
        self._size, self._masking = size, masking
        self._pieces: list[Example] = []
        self._filled = 0

    def add(self, document: Example) -> Iterator[Example]:
        """Append a document, and yield the windows that it completes."""
        rest = document.tokens
        while len(rest):
            piece, rest = np.split(rest, [self._size - self._filled])
            self._pieces.append(Example(piece))
            self._filled += len(piece)
            if self._filled == self._size:
                yield from self.flush()

    def flush(self) -> Iterable[Example]:
        """Close the current window and return it, unless it has nothing to predict."""
        pieces, self._pieces, self._filled = self._pieces, [], 0
        if not pieces:
            return []
        whole = Example.joined(pieces)
        starts = [0, *whole.offsets[:-1]] if self._masking else [0]
        window = Example.of(whole.ids.tolist(), [True] * len(whole), starts)
        return [window] if window.mask.any() else []
