"""The patches and private names of transformers 5.25 that loading a model needs.

`nn/pretrained.py` and `nn/weight_source.py` use them.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, core_model_loading
from transformers.integrations import finegrained_fp8

from nemo_rl.compat.patching import replaced


def as_published(config: PreTrainedConfig, name: str, tensor: Tensor) -> Tensor:
    """Finish converting a tensor back to the layout of the model's published files.

    transformers transposes Qwen3-VL's experts as it loads them, but not as it saves them. vLLM reads only the published
    layout.
    """
    was_transposed = config.model_type == "qwen3_vl_moe" and ".mlp.experts." in name
    return tensor.transpose(1, 2).contiguous() if was_transposed else tensor


@contextmanager
def checked_fp8_dequantisation() -> Iterator[list[str]]:
    """Within the block, fix two silent faults of transformers' FP8 dequantisation.

    Yields a list that collects the names of FP8 weights without scales. Raising an error for them would not work,
    because transformers hides what a conversion raises.
    """
    unscaled_weights: list[str] = []
    original: Any = finegrained_fp8.Fp8Dequantize

    class CheckedFp8Dequantize(original):
        def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
            # The original takes an FP8 weight that has no scales as it is.
            for key, parts in input_dict.items():
                first = parts[0] if isinstance(parts, list) else parts
                is_fp8_weight = key.endswith("weight") and first.dtype == torch.float8_e4m3fn
                if is_fp8_weight and f"{key}_scale_inv" not in input_dict:
                    unscaled_weights.append(kwargs.get("full_layer_name") or key)
            return super().convert(input_dict, *args, **kwargs)

        def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
            # The original infers the block size from the number of scales. That is wrong if the last block is short,
            # as in DeepSeek-V3, so such an axis gets one scale per element.
            block_shape = self.hf_quantizer.quantization_config.weight_block_size
            if block_shape and scales.ndim > 1:
                for dim, block_size in zip((-2, -1), block_shape, strict=True):
                    length = quantized.shape[dim]
                    if length % block_size and scales.shape[dim] == length // block_size + 1:
                        scales = scales.index_select(dim, torch.arange(length) // block_size)
            return super()._dequantize_one(quantized, scales, output_dtype)

    with replaced(finegrained_fp8, "Fp8Dequantize", CheckedFp8Dequantize):
        yield unscaled_weights


@dataclass
class UnreadTensor:
    """Stands in for a tensor of a model's files in `from_pretrained`, which then loads a meta tensor in its place.

    It has just the methods that transformers calls on such a tensor.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    requested_dtype: torch.dtype | None = None  # what transformers has asked to convert it to

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def __getitem__(self, _: object) -> "UnreadTensor":
        return self

    def to(self, device: object = None, dtype: torch.dtype | None = None) -> Tensor:
        self.requested_dtype = dtype
        return torch.empty(self.shape, dtype=dtype or self.dtype, device="meta")


@dataclass
class Conversion:
    """How transformers made one or more of a model's tensors from tensors in its files."""

    transform: Any  # transformers' `WeightTransform`
    # The names of the input tensors in the files, by the transform's pattern that they match. For stacked experts, a
    # pattern has one name per expert.
    sources: dict[str, list[str]] = field(default_factory=dict)
    convert: Any = None  # repeats the call that transformers made, given a transform as its only argument

    @property
    def only_renames(self) -> bool:
        return not self._operations

    @property
    def sources_in_order(self) -> list[list[str]]:
        """The values of `sources`, in the order in which the transform concatenates them."""
        return [self.sources[pattern] for pattern in self.transform.source_patterns if pattern in self.sources]

    def stacks(self, count: int) -> bool:
        """Whether each pattern has `count` sources, which are stacked along a new first axis."""
        has_count = {len(names) for names in self.sources.values()} == {count}
        return has_count and (core_model_loading.MergeModulelist, 0) in self._operations

    @property
    def only_concatenates_after_stacking(self) -> bool:
        """Whether all that follows the first operation is at most a concatenation along axis 1."""
        return self._operations[1:] in ([], [(core_model_loading.Concatenate, 1)])

    def run(self, name: str, readers: Mapping[str, Sequence[Callable[[], Tensor]]]) -> Tensor:
        """Convert again, and return the result `name`. `readers` has functions that read the inputs, by pattern."""
        transform = copy.copy(self.transform)
        transform.collected_tensors = readers
        result = self.convert(transform)[name]
        return result[0] if isinstance(result, list) else result

    @property
    def _operations(self) -> list[tuple[type, int | None]]:
        operations = getattr(self.transform, "operations", ())
        return [(type(operation), getattr(operation, "dim", None)) for operation in operations]


@contextmanager
def recording_conversions() -> Iterator[dict[str, Conversion]]:
    """Record how `from_pretrained` converts tensors within the block. transformers has no hook for that.

    Yields a dict that then has the conversion of each of the model's tensors, by the tensor's name in the model.
    """
    by_name: dict[str, Conversion] = {}
    by_transform_id: dict[int, Conversion] = {}
    original_add_tensor = core_model_loading.WeightTransform.add_tensor

    def add_tensor(transform: Any, target: str, source: str, pattern: str, tensor: Any) -> None:
        conversion = by_transform_id.setdefault(id(transform), Conversion(transform))
        conversion.sources.setdefault(pattern, []).append(source)
        original_add_tensor(transform, target, source, pattern, tensor)

    def recorded(original_convert: Any) -> Any:
        def convert(transform: Any, name: str, **arguments: Any) -> Any:
            conversion = by_transform_id[id(transform)]
            results = original_convert(transform, name, **arguments)
            conversion.convert = partial(original_convert, layer_name=name, **(arguments | {"loading_info": None}))
            by_name.update(dict.fromkeys(results, conversion))
            return results

        return convert

    renaming = core_model_loading.WeightRenaming
    converter = core_model_loading.WeightConverter
    with (
        replaced(core_model_loading.WeightTransform, "add_tensor", add_tensor),
        replaced(renaming, "convert", recorded(renaming.convert)),
        replaced(converter, "convert", recorded(converter.convert)),
    ):
        yield by_name
