"""Where each parameter of the Megatron worker lies in the tensors of a transformers model.

A parameter may join several tensors, such as those of query, key and value, and tensor and expert parallelism give each
rank a slice. So a rank's parameter consists of *pieces*: slices of transformers' tensors. `builder.py` states a `Rule`
for each parameter, from which a rank gets its `ParameterMap`. Those maps serve for loading the model, for streaming
weights to the generator, and for checkpoints.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import ceil, prod

import torch
from torch import Tensor

from nemo_rl.nn.weight_files import Box, shape_of


@dataclass(frozen=True)
class TensorSlice:
    """A piece: a slice of the transformers tensor with this name."""

    name: str
    index: Box

    @property
    def shape(self) -> tuple[int, ...]:
        return shape_of(self.index)


@dataclass(frozen=True)
class ParameterMap:
    """The pieces that make up one parameter on one rank."""

    pieces: tuple[TensorSlice, ...]
    is_split: bool  # by tensor parallelism
    is_expert: bool  # whether the first axis is the experts

    @property
    def joined_axis(self) -> int:
        """The axis along which the pieces lie side by side."""
        return 1 if self.is_expert else 0

    @property
    def sizes(self) -> list[int]:
        """The size of each piece on `joined_axis`."""
        return [piece.shape[self.joined_axis] for piece in self.pieces]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the parameter, without any padding of a vocabulary."""
        shape = list(self.pieces[0].shape)
        shape[self.joined_axis] = sum(self.sizes)
        return tuple(shape)

    def slices(self, span: slice) -> Iterator[tuple[TensorSlice, slice]]:
        """Yield the slices of transformers' tensors that `span`, a range of the flattened parameter, holds.

        Each comes with the range that it fills, counted from the start of the span. Vocabulary padding is left out.
        """
        run_start = 0
        for run in self._contiguous_runs():
            run_stop = run_start + prod(run.shape)
            position = max(run_start, span.start)
            for box in _boxes(run.index, position - run_start, min(run_stop, span.stop) - run_start):
                size = prod(shape_of(box))
                yield TensorSlice(run.name, box), slice(position - span.start, position - span.start + size)
                position += size
            run_start = run_stop

    def split(self, tensor: Tensor) -> tuple[Tensor, ...]:
        """Cut a tensor that is shaped like the parameter into a view of each piece."""
        return tensor.narrow(self.joined_axis, 0, sum(self.sizes)).split(self.sizes, self.joined_axis)

    def _contiguous_runs(self) -> Iterator[TensorSlice]:
        """The parts of the pieces that each lie contiguously in the parameter, in the parameter's order."""
        if not self.is_expert or len(self.pieces) == 1:
            yield from self.pieces
            return
        experts = self.pieces[0].index[0]
        for expert in range(experts.start, experts.stop):
            for piece in self.pieces:
                yield TensorSlice(piece.name, (slice(expert, expert + 1), *piece.index[1:]))


def _boxes(box: Box, start: int, stop: int) -> Iterator[Box]:
    """Cover the values from `start` to `stop` of a flattened box with a few boxes, in order."""
    row_size = prod(shape_of(box[1:]))
    while start < stop:
        row, offset = divmod(start, row_size)
        first_row = box[0].start + row
        whole_rows = 0 if offset else (stop - start) // row_size
        if whole_rows:
            yield slice(first_row, first_row + whole_rows), *box[1:]
        else:
            for inner in _boxes(box[1:], offset, min(row_size, stop - row * row_size)):
                yield slice(first_row, first_row + 1), *inner
        start = (row + max(whole_rows, 1)) * row_size


@dataclass(frozen=True)
class RankPosition:
    """A rank's place among the ranks that divide a parameter.

    For the parameters of experts, the tensor axis is that of expert tensor parallelism.
    """

    tensor_rank: int
    tensor_size: int
    expert_rank: int = 0
    expert_size: int = 1


@dataclass(frozen=True)
class Rule:
    """How a parameter is made from transformers' tensors."""

    parts: tuple[str, ...]  # the names of the tensors that it joins
    axis: int | None = None  # the axis that tensor parallelism splits, if any
    # Where transformers has itself joined several matrices along that axis: their sizes, by the part's name. Tensor
    # parallelism splits each of these *sections* separately.
    sections: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    by_expert: bool = False  # whether the first axis is the experts

    def map(self, shapes: Mapping[str, torch.Size], position: RankPosition) -> ParameterMap:
        """Find a rank's pieces. `shapes` has the shape of each of transformers' tensors, by name."""
        pieces = []
        for name in self.parts:
            index = [slice(0, size) for size in shapes[name]]
            if self.by_expert:
                index[0] = _share(index[0], position.expert_rank, position.expert_size)
            if self.axis is None:
                pieces.append(TensorSlice(name, tuple(index)))
                continue
            section_sizes = self.sections.get(name) or (shapes[name][self.axis],)
            for start, stop in pairwise(accumulate(section_sizes, initial=0)):
                index[self.axis] = _share(slice(start, stop), position.tensor_rank, position.tensor_size)
                pieces.append(TensorSlice(name, tuple(index)))
        mapping = ParameterMap(tuple(pieces), is_split=self.axis is not None, is_expert=self.by_expert)
        assert len(pieces) == 1 or self.axis == mapping.joined_axis, f"{self.parts} cannot be joined on this axis"
        return mapping


def _share(whole: slice, rank: int, ranks: int) -> slice:
    """A rank's share of a range. Only a vocabulary may be uneven, and its last shares are then shorter."""
    size = ceil((whole.stop - whole.start) / ranks)
    start = whole.start + rank * size
    return slice(min(start, whole.stop), min(start + size, whole.stop))
