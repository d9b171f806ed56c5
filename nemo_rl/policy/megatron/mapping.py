"""Where each of Megatron's parameters lies in the tensors of a transformers model.

Megatron joins several tensors into one parameter, such as those of query, key and value, and tensor and expert
parallelism then give each rank a slice. So a rank's parameter consists of *pieces*: slices of transformers' tensors.
A model family states its rules as a `WeightMapping`, from which each parameter gets a `ParameterMap`. Those maps serve
for loading the model, for streaming weights to the generator, and for checkpoints.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from math import ceil, prod
from typing import Any

import torch
from torch import Tensor

from nemo_rl.nn.lora import DOWN_SUFFIX, UP_SUFFIX
from nemo_rl.nn.pretrained import SCORE_WEIGHT
from nemo_rl.nn.weight_files import Box, shape_of

HEAD = "lm_head.weight"


def body_of(model: Any) -> str:
    """The *body* of a transformers model: what the names in its language model begin with, apart from the head's.

    It is "model." in a causal LM, and longer in a multimodal model, as in "model.language_model.".
    """
    embedding = model.get_input_embeddings()
    name = next(name for name, module in model.named_modules() if module is embedding)
    return name.rpartition(".")[0] + "."


def embedding_name(body: str) -> str:
    """The name of the embedding's weight."""
    return f"{body}embed_tokens.weight"


@dataclass(frozen=True)
class Rule:
    """How one of Megatron's modules or parameters is made from those of transformers."""

    parts: tuple[str, ...]  # transformers' names, whose tensors are joined along the first axis
    axis: int | None = None  # the axis that tensor parallelism splits, if any
    by_head: bool = False  # whether the parts alternate, once for each key head
    by_expert: bool = False  # whether the first axis is the experts. The parts are then joined along the second


def _outer_rules(body: str, tied: bool) -> dict[str, Rule]:
    """The rules for the parameters outside the decoder layers, which are alike in all families."""
    return {
        "embedding.word_embeddings.weight": Rule((embedding_name(body),), axis=0),
        "decoder.final_layernorm.weight": Rule((f"{body}norm.weight",)),
        "output_layer.weight": Rule((embedding_name(body) if tied else HEAD,), axis=0),
        SCORE_WEIGHT: Rule((SCORE_WEIGHT,)),
    }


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

    shape: torch.Size
    pieces: tuple[TensorSlice, ...]
    groups: int  # each piece is cut into this many groups of rows, and the pieces alternate group by group
    is_split: bool  # by tensor parallelism
    is_expert: bool  # whether the first axis is the experts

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

    def split(self, tensor: Tensor) -> list[Tensor]:
        """Cut a tensor that is shaped like the parameter into the values of each piece."""
        dim = 1 if self.is_expert else 0
        sizes = [piece.shape[dim] for piece in self.pieces]
        return separate(tensor.narrow(dim, 0, sum(sizes)), sizes, self.groups, dim)

    def _contiguous_runs(self) -> Iterator[TensorSlice]:
        """The parts of the pieces that each lie contiguously in the parameter, in the parameter's order."""
        # Pieces that are joined along the second axis alternate expert by expert.
        groups = self.shape[0] if self.is_expert and len(self.pieces) > 1 else self.groups
        for group in range(groups):
            for piece in self.pieces:
                rows = piece.shape[0] // groups
                first_row = piece.index[0].start + group * rows
                yield TensorSlice(piece.name, (slice(first_row, first_row + rows), *piece.index[1:]))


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
    """A rank's place on the tensor, pipeline and expert axes, which decides its part of one chunk of the model."""

    tensor_rank: int
    tensor_size: int
    first_layer: int  # of the chunk
    experts: slice  # the indices of this rank's experts
    key_heads: int  # how many are on this rank
    tied: bool  # whether the head is the embedding
    body: str  # see `body_of`

    def layer_prefix(self, layer_in_chunk: int) -> str:
        """What the names of that layer's tensors begin with in transformers."""
        return f"{self.body}layers.{self.first_layer + layer_in_chunk}."

    def groups(self, rule: Rule) -> int:
        """`ParameterMap.groups` for a rule."""
        return self.key_heads if rule.by_head else 1


@dataclass(frozen=True)
class WeightMapping:
    """A family's rules for one decoder layer. All names are relative to the layer."""

    modules: Mapping[str, Rule]  # by the path of a Megatron module, which has a weight and perhaps a bias
    parameters: Mapping[str, Rule] = field(default_factory=dict)  # by the path of any other Megatron parameter
    # Where transformers has itself joined several matrices along the split axis: their sizes, by the part's name.
    # Tensor parallelism splits each of them separately.
    sections: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    def map_parameter(
        self, name: str, shape: torch.Size, shapes: Mapping[str, torch.Size], position: RankPosition
    ) -> ParameterMap:
        """Find the pieces of the parameter that has this name in a chunk, and this shape on the rank.

        `shapes` has the shape of each tensor of the transformers model, including any LoRA factors.
        """
        rule, prefix, suffix = self._find_rule(name, position)
        pieces = []
        for part in rule.parts:
            tensor_name = prefix + part + suffix
            index = [slice(0, size) for size in shapes[tensor_name]]
            if rule.by_expert:
                index[0] = position.experts
            if rule.axis is None:
                pieces.append(TensorSlice(tensor_name, tuple(index)))
                continue
            section_sizes = self.sections.get(part, (shapes[tensor_name][rule.axis],))
            for section_start, section_stop in pairwise(accumulate(section_sizes, initial=0)):
                share = ceil((section_stop - section_start) / position.tensor_size)  # a vocabulary may be padded
                start = section_start + position.tensor_rank * share
                index[rule.axis] = slice(min(start, section_stop), min(start + share, section_stop))
                pieces.append(TensorSlice(tensor_name, tuple(index)))
        return ParameterMap(
            shape, tuple(pieces), position.groups(rule), is_split=rule.axis is not None, is_expert=rule.by_expert
        )

    def _find_rule(self, name: str, position: RankPosition) -> tuple[Rule, str, str]:
        """A parameter's rule, with the prefix and the suffix that make each of its parts a full tensor name."""
        if not name.startswith("decoder.layers."):
            return _outer_rules(position.body, position.tied)[name], "", ""
        layer, _, path = name.removeprefix("decoder.layers.").partition(".")
        prefix = position.layer_prefix(int(layer))
        if path in self.parameters:
            return self.parameters[path], prefix, ""
        if match := re.fullmatch(r"(?P<module>.+)\.adapter\.(?P<factor>down|up)\.(?P<part>\d+)", path):
            module_rule = self.modules[match["module"]]
            is_up = match["factor"] == "up"
            # Only the factor on the split side of the layer is split: up if the outputs are split, or else down.
            is_split = is_up == (module_rule.axis == 0)
            rule = Rule((module_rule.parts[int(match["part"])],), module_rule.axis if is_split else None)
            return rule, prefix, UP_SUFFIX if is_up else DOWN_SUFFIX
        module, _, weight_or_bias = path.rpartition(".")
        return self.modules[module], prefix, f".{weight_or_bias}"


def interleave(parts: Sequence[Tensor], groups: int, dim: int) -> Tensor:
    """Join tensors along `dim` so that they alternate: each is cut into `groups` equal groups."""
    return torch.cat([part.unflatten(dim, (groups, -1)) for part in parts], dim + 1).flatten(dim, dim + 1)


def separate(joined: Tensor, sizes: Sequence[int], groups: int, dim: int) -> list[Tensor]:
    """Undo `interleave` of parts with these sizes."""
    parts = joined.unflatten(dim, (groups, -1)).split([size // groups for size in sizes], dim + 1)
    return [part.flatten(dim, dim + 1) for part in parts]
