"""The one ragged type that carries data from rollout to loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.base.upload import upload


@dataclass(frozen=True)
class Batch:
    """Sequences laid end to end. A *target* is a token that is predicted and carries loss."""

    tokens: Tensor  # [tokens]
    mask: Tensor  # [tokens], true at targets
    offsets: Tensor  # [sequences + 1]
    per_target: Mapping[str, Tensor] = field(default_factory=dict)
    per_sequence: Mapping[str, Tensor] = field(default_factory=dict)
    per_token: Mapping[str, Tensor] = field(default_factory=dict)  # what the model is fed besides the token

    @classmethod
    def from_sequences(cls, tokens: Sequence[Sequence[int]], masks: Sequence[Sequence[int]]) -> Self:
        """Nothing predicts a sequence's first token, so it is no target whatever its mask says."""
        lengths = [len(sequence) for sequence in tokens]
        if lengths != [len(mask) for mask in masks]:
            raise ValueError("every sequence needs a mask of its own length")
        offsets = _offsets(torch.tensor(lengths, dtype=torch.long))
        mask = torch.from_numpy(np.fromiter(chain.from_iterable(masks), bool))
        mask[offsets[offsets < len(mask)]] = False
        return cls(torch.from_numpy(np.fromiter(chain.from_iterable(tokens), np.int64)), mask, offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @cached_property
    def target_offsets(self) -> Tensor:
        """[sequences + 1]: where each sequence starts in a per-target column."""
        return _offsets(torch.tensor([np.count_nonzero(own) for own in self._masks()], dtype=torch.long))

    @property
    def target_counts(self) -> Tensor:
        return self.target_offsets.diff()

    @property
    def num_targets(self) -> int:
        return int(self.target_offsets[-1])

    @cached_property
    def fed_lengths(self) -> Tensor:
        """[sequences]: how many tokens the model must read, which is all before the last target."""
        lengths = [len(own) - 1 if len(own) and own[-1] else max(0, own.tobytes().rfind(1)) for own in self._masks()]
        return torch.tensor(lengths, dtype=torch.long)

    def _masks(self) -> Iterator[NDArray[np.bool_]]:
        """One per sequence. An operation on all tokens at once would take eight bytes for each."""
        mask = self.mask.numpy()
        return (mask[start:end] for start, end in pairwise(self.offsets.tolist()))

    def spread(self, values: Tensor) -> Tensor:
        """Repeat one value per sequence into one per target."""
        return values.repeat_interleave(self.target_counts)

    @cached_property
    def episodes(self) -> Tensor:
        """[sequences]: the column `episode`, renumbered from 0. Without one, each sequence is an episode."""
        return self.per_sequence.get("episode", torch.arange(len(self))).unique(return_inverse=True)[1]

    def episode_means(self, values: Tensor) -> Tensor:
        """For each target, the mean of a per-target column over its episode."""
        owners = upload(self.spread(self.episodes), values.device)
        return values.new_zeros(len(self)).scatter_reduce(0, owners, values, "mean", include_self=False)[owners]

    def with_targets(self, **columns: Tensor) -> Self:
        _check_lengths(columns, self.num_targets)
        return replace(self, per_target={**self.per_target, **columns})

    def with_sequences(self, **columns: Tensor) -> Self:
        _check_lengths(columns, len(self))
        return replace(self, per_sequence={**self.per_sequence, **columns})

    def with_tokens(self, **columns: Tensor) -> Self:
        _check_lengths(columns, len(self.tokens))
        return replace(self, per_token={**self.per_token, **columns})

    def target_indices(self, sequences: Sequence[int]) -> Tensor:
        """Where the targets of these sequences stand in a per-target column."""
        return _ranges(self.target_offsets, torch.tensor(sequences, dtype=torch.long))

    def select(self, sequences: Sequence[int]) -> "Batch":
        """A copy that holds these sequences, in this order."""
        rows = torch.tensor(sequences, dtype=torch.long)
        tokens, targets = _bounds(self.offsets, rows), _bounds(self.target_offsets, rows)
        return Batch(
            _joined(self.tokens, tokens),
            _joined(self.mask, tokens),
            _offsets(self.offsets[rows + 1] - self.offsets[rows]),
            {name: _joined(column, targets) for name, column in self.per_target.items()},
            {name: column[rows] for name, column in self.per_sequence.items()},
            {name: _joined(column, tokens) for name, column in self.per_token.items()},
        )

    def columns_to(self, device: torch.device) -> Self:
        """Move the columns per target, which a loss reads. All else stays on the host."""
        return replace(self, per_target={name: upload(column, device) for name, column in self.per_target.items()})


# From the targets' logprobs to one value per target. The batch holds whole sequences, but any subset of a step's.
type Loss = Callable[[Tensor, Batch], Tensor]


def _offsets(lengths: Tensor) -> Tensor:
    return torch.cat([torch.zeros(1, dtype=torch.long), lengths.cumsum(0)])


def _bounds(offsets: Tensor, rows: Tensor) -> list[slice]:
    return list(map(slice, offsets[rows].tolist(), offsets[rows + 1].tolist()))


def _joined(column: Tensor, bounds: list[slice]) -> Tensor:
    return torch.cat([column[:0], *(column[own] for own in bounds)])


def _ranges(offsets: Tensor, rows: Tensor) -> Tensor:
    """The ranges offsets[row]..offsets[row + 1], concatenated."""
    lengths = offsets[rows + 1] - offsets[rows]
    shifts = (offsets[rows] - _offsets(lengths)[:-1]).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts))


def _check_lengths(columns: Mapping[str, Tensor], expected: int) -> None:
    for name, column in columns.items():
        if len(column) != expected:
            raise ValueError(f"column {name!r} has {len(column)} values, but needs {expected}")
