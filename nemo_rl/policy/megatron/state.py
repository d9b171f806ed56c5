"""Checkpoints through Megatron's distributed checkpointing, under transformers' names and shapes.

So they have the format of the DTensor worker's: either worker resumes from either, in any layout.
"""

import os
from collections.abc import Mapping, Sequence
from itertools import accumulate, groupby, product
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import TorchDistLoadShardedStrategy
from torch import Tensor, nn

from nemo_rl.policy.megatron.mapping import TensorSlice
from nemo_rl.policy.megatron.model import MegatronModel
from nemo_rl.policy.megatron.optimizer import ShardedOptimizer
from nemo_rl.policy.stored import MODEL, OPTIMIZER, as_user_error, own_checksums, read_into, stored_tensors

_LOADED_AT_ONCE = 2**28  # about so many values, to bound the host's memory


class MegatronState:
    def __init__(self, model: MegatronModel, optimizer: ShardedOptimizer, shapes: Mapping[str, torch.Size]) -> None:
        self._model, self._optimizer, self._shapes = model, optimizer, shapes
        self._trained = [parameter for parameter in model.mappings if parameter.requires_grad]

    def save(self, folder: str) -> dict[str, str]:
        fields, counters = self._fields()
        entries: list[Any] = []
        for field in (None, *fields):
            for parameter in self._trained:
                whole = self._optimizer.whole(parameter, self._own(parameter, field))
                mapping = self._model.mappings[parameter]
                if self._model.owns(parameter):
                    parts = zip(mapping.pieces, mapping.split(whole.cpu()), strict=True)
                    entries += [self._sharded(piece, field, part.contiguous()) for piece, part in parts]
        for parameter in filter(self._model.owns, self._model.frozen):
            (piece,) = self._model.mappings[parameter].pieces
            entries.append(self._sharded(piece, None, self._model.initial(parameter)))
        names: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(names, self._names())
        if dist.get_rank() == 0:  # a counter such as Adam's step is the same for all, but stored with each
            for name in {name for own in names for name in own}:
                entries += [ShardedTensor.from_rank_offsets(_key(name, f), v.clone()) for f, v in counters.items()]
        with as_user_error("A rank failed to save"):
            os.makedirs(folder, exist_ok=True)
            dist_checkpointing.save({str(number): entry for number, entry in enumerate(entries)}, folder)
            return own_checksums(folder)

    def load(self, folder: str) -> None:
        with as_user_error(f"Cannot read the checkpoint in {folder}"):
            fields: list[str] = []
            if any(key.startswith(OPTIMIZER) for key in stored_tensors(folder)):
                self._optimizer.step(0)  # an optimizer makes its state in its first step
                fields, counters = self._fields()
                stored = {_key(self._names()[0], field): value for field, value in counters.items()}
                read_into(stored, folder, alone=True)
                for parameter in self._optimizer.shards:
                    for counter, value in counters.items():
                        self._optimizer.state(parameter)[counter].copy_(value)
            for some in _in_chunks(self._trained):
                self._load_field(folder, None, some)
            for field, some in product(fields, _in_chunks(list(self._optimizer.shards))):
                self._load_field(folder, field, some)

    def _load_field(self, folder: str, field: str | None, parameters: Sequence[nn.Parameter]) -> None:
        """Load one optimizer field or, for None, the weights. It is no collective, so ranks' requests may differ."""
        mappings = [self._model.mappings[parameter] for parameter in parameters]
        wanted: dict[str, Any] = {
            f"{number} {part}": self._sharded(piece, field, torch.empty(piece.shape))
            for number, mapping in enumerate(mappings)
            for part, piece in enumerate(mapping.pieces)
        }
        loaded = TorchDistLoadShardedStrategy().load(wanted, Path(folder))
        for number, (parameter, mapping) in enumerate(zip(parameters, mappings, strict=True)):
            whole = mapping.join([loaded.pop(f"{number} {part}") for part in range(len(mapping.pieces))])
            if field is None:
                parameter.data.copy_(whole)
            if (own := self._own(parameter, field)) is not None:
                own.data.copy_(whole.flatten()[self._optimizer.shards[parameter].span])

    def _own(self, parameter: nn.Parameter, field: str | None) -> Tensor | None:
        """This rank's span of a field of the optimizer's state or, for None, of the master weights."""
        if parameter not in self._optimizer.shards:
            return None
        return self._optimizer.shards[parameter].master if field is None else self._optimizer.state(parameter)[field]

    def _fields(self) -> tuple[list[str], dict[str, Tensor]]:
        """Find the optimizer's per-weight fields and its counters. All ranks are asked, as some have no state."""
        state = next(map(self._optimizer.state, self._optimizer.shards), {})
        tensors = {field: value for field, value in state.items() if torch.is_tensor(value)}
        own = [f for f, v in tensors.items() if v.ndim], {f: v.cpu().clone() for f, v in tensors.items() if not v.ndim}
        everyones: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyones, own)
        return max(everyones, key=lambda found: len(found[0]))

    def _names(self) -> list[str]:
        return [piece.name for parameter in self._trained for piece in self._model.mappings[parameter].pieces]

    def _sharded(self, piece: TensorSlice, field: str | None, data: Tensor) -> Any:
        offset = tuple(part.start for part in piece.index)
        shape = tuple(self._shapes[piece.name])
        return ShardedTensor(_key(piece.name, field), data, data.dtype, piece.shape, shape, offset, None)


def _in_chunks(parameters: Sequence[nn.Parameter]) -> list[list[nn.Parameter]]:
    ends = zip(accumulate(parameter.numel() for parameter in parameters), parameters, strict=True)
    return [[parameter for _, parameter in run] for _, run in groupby(ends, lambda end: end[0] // _LOADED_AT_ONCE)]


def _key(name: str, field: str | None) -> str:
    return MODEL + name if field is None else f"{OPTIMIZER}{name}/{field}"
