"""A pretrained model's weights, read a slice at a time, under the names and shapes that transformers gives them.

transformers renames, stacks and dequantises tensors as it loads them. So it loads the model once from tensors that have
no values, and the conversions that it makes are noted. A read then runs one of them, on as little as it can.
"""

import copy
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from math import prod
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import core_model_loading as conversions
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from nemo_rl.errors import UserError, first_line
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_files import Box, StoredTensor, open_file, overlap, shape_of, whole_box, within

_COMPARED_AT_ONCE = 2**24


class WeightSource:
    """`model` has its parameters on the meta device, tied and frozen as they are trained, and its buffers' values."""

    def __init__(self, name: str, whole: bool = False, section: str = "policy") -> None:
        """`whole` is as in `pretrained.load_model`."""
        unread = {key: _Unread(own) for key, own in open_weights(name, section).items()}
        with _noting(unread) as self._conversions:
            self.model: Any = pretrained.load_model(name, torch.float32, whole, unread, section)
        loaded = {id(part) for noted in self._conversions.values() for parts in noted.inputs.values() for part in parts}
        # The tensors of the files that the model has no place for, under their names there.
        self.unloaded = {key: tensor.stored for key, tensor in unread.items() if id(tensor) not in loaded}
        self.model.name_or_path = self.model.config.name_or_path = name
        self._names = pretrained.named_weights(self.model, remove_duplicate=False)
        for target, origin in list(self.model.all_tied_weights_keys.items()):
            self._settle_tie(target, origin)
        for key, buffer in self.model.named_buffers(remove_duplicate=False):
            if buffer.is_meta:
                owner, _, attribute = key.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, self.whole(key).to(buffer.dtype, copy=True))

    def read(self, name: str, box: Box) -> Tensor:
        """In the dtype of its file, or of its conversion. Copy the result; it may be a view of the file."""
        like = self._names[name]
        if not like.is_meta:  # a buffer that the model computes, or a parameter that files may lack
            return like.detach()[box]
        if not prod(shape_of(box)):
            return torch.empty(shape_of(box))
        if name not in self._conversions:
            name = next(other for other, own in self._names.items() if own is like and other in self._conversions)
        return self._conversions[name].read(name, like.shape, box)

    def whole(self, name: str) -> Tensor:
        return self.read(name, whole_box(self._names[name].shape))

    def fingerprint(self, unseen: Collection[str] = ()) -> str:
        """Call it before anything is added to `model`."""

        def start(name: str, shape: torch.Size) -> Tensor:
            sizes = [-(-pretrained.FINGERPRINT_VALUES // (prod(shape[axis + 1 :]) or 1)) for axis in range(len(shape))]
            return self.read(name, whole_box(map(min, sizes, shape))).float()

        parameters = self.model.named_parameters()
        return pretrained.fingerprint(start(name, own.shape) for name, own in parameters if name not in unseen)

    def _settle_tie(self, target: str, origin: str) -> None:
        """As in transformers, two different tensors in the files overrule a config that ties them."""
        if not {target, origin} <= self._conversions.keys():
            return
        first, *rest = whole_box(shape := self._names[origin].shape)
        rows = -(-_COMPARED_AT_ONCE // prod(shape[1:]))
        boxes = [(slice(at, min(at + rows, first.stop)), *rest) for at in range(0, first.stop, rows)]
        if all(torch.equal(self.read(target, box).float(), self.read(origin, box).float()) for box in boxes):
            owner, _, attribute = target.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, self.model.get_parameter_or_buffer(origin))
        else:
            del self.model.all_tied_weights_keys[target]


def open_weights(name: str, section: str = "policy") -> dict[str, StoredTensor]:
    """The tensors in a model's files, under their names there. A model from the hub is downloaded."""
    try:
        tensors: dict[str, StoredTensor] = {}
        for file in _weight_files(name, section):
            if file.endswith(".safetensors"):
                tensors |= open_file(file)[0]
            else:  # torch's own format, of which transformers loads tensors and nothing else
                loaded = load_state_dict(file).items()
                tensors |= {key: StoredTensor(own.shape, own.dtype, own.__getitem__) for key, own in loaded}
        return tensors
    except Exception as error:  # the hub and each format have exceptions of their own
        raise UserError(
            f"Cannot load the weights of {section}.model_name={name} ({first_line(error)}). "
            "Check that its files are complete."
        ) from error


def _weight_files(name: str, section: str) -> list[str]:
    chosen = getattr(pretrained.load_config(name, section), "transformers_weights", None)
    usual = [base + end for base in ("model.safetensors", "pytorch_model.bin") for end in ("", ".index.json")]
    for candidate in [chosen] if chosen else usual:
        found = None
        with suppress(OSError):
            found = cached_file(name, candidate)
        if found and candidate.endswith(".index.json"):
            shards = {*json.loads(Path(found).read_bytes())["weight_map"].values()}
            return [str(cached_file(name, shard)) for shard in sorted(shards)]
        if found:
            return [found]
    raise FileNotFoundError(f"it has no {chosen or usual[0]}")


@dataclass
class _Unread:
    """What transformers takes for a tensor of a file. It notes the dtype that was asked for."""

    stored: StoredTensor
    wanted: torch.dtype | None = None

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, _: object) -> "_Unread":
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Tensor:
        self.wanted = dtype
        return torch.empty(self.stored.shape, dtype=dtype or self.dtype, device="meta")

    def whole(self) -> Tensor:
        return self.stored.whole().to(self.wanted or self.dtype)


@dataclass
class _Conversion:
    transform: Any
    inputs: dict[str, list[_Unread]] = field(default_factory=dict)  # by the transform's pattern
    convert: Any = None  # the call that transformers made, without its transform

    def read(self, name: str, shape: torch.Size, box: Box) -> Tensor:
        steps = [(type(own), getattr(own, "dim", None)) for own in getattr(self.transform, "operations", ())]
        if not steps:
            [[only]] = self.inputs.values()
            return only.stored.read(box)
        stacks = (conversions.MergeModulelist, 0) in steps and {*map(len, self.inputs.values())} == {shape[0]}
        if stacks and steps[1:] in ([], [(conversions.Concatenate, 1)]):
            return self._read_stacked(box)
        transform, rows = copy.copy(self.transform), box[0] if stacks else slice(None)
        transform.collected_tensors = {key: [own.whole for own in parts[rows]] for key, parts in self.inputs.items()}
        result = self.convert(transform)[name]
        return (result[0] if isinstance(result, list) else result)[(slice(None), *box[1:]) if stacks else box]

    def _read_stacked(self, box: Box) -> Tensor:
        """Files have a tensor for each expert and each of its maps, which are joined along their first axis."""
        values, first = torch.empty(shape_of(box)), 0
        for parts in filter(None, map(self.inputs.get, self.transform.source_patterns)):
            rows, *rest = parts[0].stored.shape
            place, first = (slice(first, first + rows), *whole_box(rest)), first + rows
            if both := overlap(place, box[1:]):
                for own, part in zip(values, parts[box[0]], strict=True):
                    own[within(both, box[1:])] = part.stored.read(within(both, place))
        return values


@contextmanager
def _noting(unread: Mapping[str, _Unread]) -> Iterator[dict[str, _Conversion]]:
    """Gives the conversion that has made each of a model's tensors, once it has been loaded inside."""
    by_name: dict[str, _Conversion] = {}
    by_transform: dict[int, _Conversion] = {}
    add_tensor = conversions.WeightTransform.add_tensor

    def add(transform: Any, target: str, source: str, pattern: str, tensor: Any) -> None:
        noted = by_transform.setdefault(id(transform), _Conversion(transform))
        noted.inputs.setdefault(pattern, []).append(unread[source])
        add_tensor(transform, target, source, pattern, tensor)

    def noting(original: Any) -> Any:
        def convert(transform: Any, name: str, **arguments: Any) -> Any:
            noted, results = by_transform[id(transform)], original(transform, name, **arguments)
            noted.convert = partial(original, layer_name=name, **arguments | {"loading_info": None})
            by_name.update(dict.fromkeys(results, noted))
            return results

        return convert

    with (
        patch.object(conversions.WeightTransform, "add_tensor", add),
        patch.object(conversions.WeightRenaming, "convert", noting(conversions.WeightRenaming.convert)),
        patch.object(conversions.WeightConverter, "convert", noting(conversions.WeightConverter.convert)),
    ):
        yield by_name
