"""A rank's part of a checkpoint, under transformers' names and shapes.

So it has the format of the DTensor worker's: either worker resumes from either, in any layout. Each rank stores and
reads its own span of the master weights and of their optimizer state, with no collective.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nemo_rl.nn.weight_files import shape_of
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.megatron.optimizer import ShardedOptimizer
from nemo_rl.policy.stored.parts import MODEL, OPTIMIZER, Part
from nemo_rl.policy.stored.reader import StoredState
from nemo_rl.policy.stored.writer import BackgroundSave


class MegatronState:
    def __init__(self, model: MegatronModel, optimizer: ShardedOptimizer, shapes: Mapping[str, torch.Size]) -> None:
        self._model, self._optimizer, self._shapes = model, optimizer, shapes

    def save(self, folder: str) -> BackgroundSave:
        parts: list[Part] = []
        for parameter in filter(self._model.is_original, self._optimizer.shards):
            for field, values in self._fields(parameter).items():
                if values.ndim:
                    parts += self._parts(parameter, field, values, self._optimizer.shards[parameter].span)
                else:  # a counter such as Adam's step is stored once, by the rank that has the tensor's first value
                    parts += [Part(_key(name, field), (), (), values) for name in self._begun(parameter)]
        for parameter in filter(self._model.is_original, self._model.frozen):
            if self._model.data_group(parameter).rank() == 0:
                span = slice(0, parameter.numel())
                parts += self._parts(parameter, None, self._model.fill(torch.empty(span.stop), parameter, span), span)
        return BackgroundSave(folder, parts)

    def load(self, folder: str) -> None:
        stored = StoredState(folder)
        if any(key.startswith(OPTIMIZER) for key in stored.shapes):
            self._optimizer.step(0)  # an optimizer makes its state in its first step
        parts: list[Part] = []
        for parameter in (own for own in self._model.mappings if own.requires_grad):
            parts += self._parts(parameter, None, parameter.data, slice(0, parameter.numel()))
        for parameter, shard in self._optimizer.shards.items():
            name = self._model.mappings[parameter].pieces[0].name
            for field, values in self._fields(parameter).items():
                counter = Part(_key(name, field), (), (), values)
                parts += self._parts(parameter, field, values, shard.span) if values.ndim else [counter]
        for part in parts:
            stored.read_into(part.values, part.key, part.shape, part.box)

    def _fields(self, parameter: nn.Parameter) -> dict[str | None, Tensor]:
        """This rank's span of each field of the optimizer's state and, as None, of the master weights."""
        state: dict[Any, Tensor] = {
            field: own for field, own in self._optimizer.state(parameter).items() if torch.is_tensor(own)
        }
        return {None: self._optimizer.shards[parameter].master.data, **state}

    def _parts(self, parameter: nn.Parameter, field: str | None, values: Tensor, span: slice) -> Iterator[Part]:
        for piece, place in self._model.mappings[parameter].slices(span):
            own = values.view(-1)[place].view(shape_of(piece.index))
            yield Part(_key(piece.name, field), tuple(self._shapes[piece.name]), piece.index, own)

    def _begun(self, parameter: nn.Parameter) -> list[str]:
        pieces = self._model.mappings[parameter].slices(self._optimizer.shards[parameter].span)
        return [piece.name for piece, _ in pieces if not any(axis.start for axis in piece.index)]


def _key(name: str, field: str | None) -> str:
    return MODEL + name if field is None else f"{OPTIMIZER}{name}/{field}"
