"""Reading a pretrained model's weights a slice at a time, under the names and shapes that transformers gives them.

Policy ranks load their shards through `WeightSource`, so that none holds the whole model. transformers renames, stacks
and dequantises tensors as it loads them. To learn how, we let it load the model once from stand-ins without values,
and record its conversions. A read then runs one of these conversions on as little data as it can.
"""

import json
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from nemo_rl.compat.transformers_loading import Conversion, UnreadTensor, recording_conversions
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_files import Box, StoredTensor, open_file, overlap, shape_of, whole_box, within

_VALUES_COMPARED_AT_ONCE = 2**24  # when checking whether two tied tensors are equal
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


class WeightSource:
    """The weights of the model `name`, read on demand. The arguments are as for `pretrained.load_model`.

    Attributes:
        model: The model with its parameters on the meta device, tied and frozen as for training. Its buffers have
            their values.
        unloaded: The tensors of the files that the model has no place for, by their names in the files.
    """

    def __init__(self, name: str, whole: bool = False, section: str = "policy") -> None:
        self._stored = open_weights(name, section)
        self._stand_ins = {key: UnreadTensor(stored.shape, stored.dtype) for key, stored in self._stored.items()}
        # A classifier's head is read separately. transformers would report it as unexpected, as if it were lost.
        without_head = {key: tensor for key, tensor in self._stand_ins.items() if key != pretrained.SCORE_WEIGHT}
        with recording_conversions() as self._conversions:
            self.model: Any = pretrained.load_model(name, torch.float32, whole, without_head, section)
        self.model.name_or_path = name
        self.model.config.name_or_path = name

        loaded_keys: set[str] = set()
        for conversion in self._conversions.values():
            loaded_keys.update(*conversion.sources.values())
        self.unloaded = {key: stored for key, stored in self._stored.items() if key not in loaded_keys}

        self._model_tensors = pretrained.named_weights(self.model, remove_duplicate=False)
        for target, origin in list(self.model.all_tied_weights_keys.items()):
            self._resolve_tie(target, origin)
        for key, buffer in self.model.named_buffers(remove_duplicate=False):
            if buffer.is_meta:
                self._set_tensor(key, self.whole(key).to(buffer.dtype, copy=True))

    def read(self, name: str, box: Box) -> Tensor:
        """A slice of one of the model's tensors, in the dtype of its file or of its conversion.

        The result may be a view of the file, so copy it.
        """
        tensor = self._model_tensors[name]
        if not tensor.is_meta:  # a buffer that the model computes, or a parameter that files may lack
            return tensor.detach()[box]
        if not prod(shape_of(box)):
            return torch.empty(shape_of(box))
        if name not in self._conversions:  # it is tied to a tensor that the files have
            tied_names = (other for other, candidate in self._model_tensors.items() if candidate is tensor)
            name = next(other for other in tied_names if other in self._conversions)
        return self._convert(name, tensor.shape, box)

    def whole(self, name: str) -> Tensor:
        """Like `read`, for all of the tensor."""
        return self.read(name, whole_box(self._model_tensors[name].shape))

    def fingerprint(self, unseen: Collection[str] = ()) -> str:
        """`pretrained.fingerprint` of the parameters not named in `unseen`. Call it before adding any to `model`."""
        return pretrained.fingerprint(
            self._read_first_values(name, parameter.shape)
            for name, parameter in self.model.named_parameters()
            if name not in unseen
        )

    def _read_first_values(self, name: str, shape: torch.Size) -> Tensor:
        """The smallest slice that holds the values that a fingerprint reads."""
        sizes = []
        for axis, size in enumerate(shape):
            values_per_index = prod(shape[axis + 1 :]) or 1
            sizes.append(min(size, -(-pretrained.FINGERPRINT_VALUES // values_per_index)))
        return self.read(name, whole_box(sizes)).float()

    def _convert(self, name: str, shape: torch.Size, box: Box) -> Tensor:
        """Compute a slice of the model's tensor `name` from the files, by its recorded conversion."""
        conversion = self._conversions[name]
        if conversion.only_renames:
            [[source]] = conversion.sources.values()
            return self._stored[source].read(box)
        stacks_experts = conversion.stacks(shape[0])
        if stacks_experts and conversion.only_concatenates_after_stacking:
            return self._read_stacked_experts(conversion, box)

        # Any other conversion needs whole tensors. If it stacks experts, only the experts in the box are read.
        experts = box[0] if stacks_experts else slice(None)
        readers = {}
        for pattern, sources in conversion.sources.items():
            readers[pattern] = [partial(self._read_source, source) for source in sources[experts]]
        converted = conversion.run(name, readers)
        return converted[(slice(None), *box[1:])] if stacks_experts else converted[box]

    def _read_source(self, key: str) -> Tensor:
        """A whole tensor of the files, in the dtype that transformers wants it in."""
        stand_in = self._stand_ins[key]
        return self._stored[key].whole().to(stand_in.requested_dtype or stand_in.dtype)

    def _read_stacked_experts(self, conversion: Conversion, box: Box) -> Tensor:
        """Read a slice of [experts, rows, ...] from files that have a tensor for each expert and projection.

        An expert's projections, such as gate and up, are concatenated along their first axis.
        """
        values = torch.empty(shape_of(box))
        experts = box[0]
        wanted = box[1:]
        first_row = 0
        for sources in conversion.sources_in_order:  # one projection's tensor names, by expert
            rows, *other_sizes = self._stored[sources[0]].shape
            projection = (slice(first_row, first_row + rows), *whole_box(other_sizes))
            first_row += rows
            common = overlap(projection, wanted)
            if not common:
                continue
            for expert_values, source in zip(values, sources[experts], strict=True):
                expert_values[within(common, wanted)] = self._stored[source].read(within(common, projection))
        return values

    def _resolve_tie(self, target: str, origin: str) -> None:
        """Decide on a pair of tensors that the config ties, if the files have both.

        As in transformers, they are tied if their values are equal, and otherwise stay separate.
        """
        if not {target, origin} <= self._conversions.keys():
            return
        rows, *other_sizes = self._model_tensors[origin].shape
        step = -(-_VALUES_COMPARED_AT_ONCE // prod(other_sizes))
        boxes = [(slice(start, min(start + step, rows)), *whole_box(other_sizes)) for start in range(0, rows, step)]
        if all(torch.equal(self.read(target, box).float(), self.read(origin, box).float()) for box in boxes):
            self._set_tensor(target, self.model.get_parameter_or_buffer(origin))
        else:
            del self.model.all_tied_weights_keys[target]

    def _set_tensor(self, name: str, tensor: Tensor) -> None:
        module_name, _, attribute = name.rpartition(".")
        setattr(self.model.get_submodule(module_name), attribute, tensor)


def open_weights(name: str, section: str = "policy") -> dict[str, StoredTensor]:
    """The tensors in a model's files, by their names in the files. A model from the hub is downloaded."""
    try:
        tensors: dict[str, StoredTensor] = {}
        for file in _weight_files(name, section):
            if file.endswith(".safetensors"):
                tensors |= open_file(file)[0]
            else:  # torch's pickle format, from which transformers loads tensors and nothing else
                for key, tensor in load_state_dict(file).items():
                    tensors[key] = StoredTensor(tensor.shape, tensor.dtype, read=tensor.__getitem__)
        return tensors
    except Exception as error:  # the hub and each format raise different exceptions
        raise pretrained.unreadable_weights(name, error, section) from error


def _weight_files(name: str, section: str) -> list[str]:
    """The paths of a model's weight files. As in transformers, its config may name the file."""
    configured = getattr(pretrained.load_config(name, section), "transformers_weights", None)
    candidates = (configured,) if configured else _WEIGHT_FILES
    for candidate in candidates:
        path = None
        with suppress(OSError):
            path = cached_file(name, candidate)
        if path and candidate.endswith(".index.json"):
            shards = set(json.loads(Path(path).read_bytes())["weight_map"].values())
            return [str(cached_file(name, shard)) for shard in sorted(shards)]
        if path:
            return [path]
    raise FileNotFoundError(f"it has no {candidates[0]}")
