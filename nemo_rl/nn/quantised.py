"""Reading a quantised model's files as plain weights, through transformers' own dequantisation."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations import finegrained_fp8

from nemo_rl.errors import UserError

METHODS = ("fp8", "mxfp4")
REMEDY = "Give the unquantised model that it was made from."
_WEIGHT_SCALE = re.compile(r"_(scale|scale_inv|scales)$")


def take_quantisation(config: PreTrainedConfig, name: str, section: str = "policy") -> dict[str, Any]:
    """Remove the config's `quantization_config`, and return it. It is empty for a plain model."""
    found = [vars(own).pop("quantization_config", None) for own in (config, config.get_text_config())]
    settings: dict[str, Any] = found[0] or found[1] or {}
    if settings and (method := settings.get("quant_method")) not in METHODS:
        raise UserError(
            f"{section}.model_name={name} is quantised with {method or 'an unnamed method'}, and only "
            f"{' and '.join(METHODS)} can be read as trainable weights. {REMEDY}"
        )
    return settings


@contextmanager
def dequantising(
    config: PreTrainedConfig, settings: dict[str, Any], name: str, section: str = "policy"
) -> Iterator[None]:
    """Inside, `from_pretrained` with this config turns files that are quantised with `settings` into plain weights."""
    if not settings:
        yield
        return
    config.quantization_config = settings | {"dequantize": True}
    vars(finegrained_fp8)["Fp8Dequantize"], _Fp8Blocks.unscaled = _Fp8Blocks, []
    try:
        yield
    finally:
        vars(finegrained_fp8)["Fp8Dequantize"] = _Fp8Blocks.__base__
    if _Fp8Blocks.unscaled:
        raise UserError(f"{section}.model_name={name} has no weight_scale_inv for {_Fp8Blocks.unscaled[0]}. {REMEDY}")


def check_scales_were_used(unused: Collection[str], model: torch.nn.Module, name: str, section: str = "policy") -> None:
    """transformers takes a tensor as it is if its scales have a name that it does not know."""
    weights = model.state_dict().keys()
    for key in sorted(unused):
        if (weight := _WEIGHT_SCALE.sub("", key)) != key and weight in weights:
            raise UserError(f"{section}.model_name={name} has scales that cannot be applied, such as {key}. {REMEDY}")


class _Fp8Blocks(finegrained_fp8.Fp8Dequantize):
    """Mends two silent faults of transformers 5.25."""

    unscaled: ClassVar[list[str]] = []  # noted here, because transformers hides what a conversion raises

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """It takes an FP8 weight that has no scales as it is."""
        for key, parts in input_dict.items():
            first = parts[0] if isinstance(parts, list) else parts
            if key.endswith("weight") and first.dtype == torch.float8_e4m3fn and f"{key}_scale_inv" not in input_dict:
                self.unscaled.append(kwargs.get("full_layer_name") or key)
        return super().convert(input_dict, *args, **kwargs)

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        """It infers a block's size from the number of scales, though the last block may be short, as in DeepSeek-V3."""
        block = self.hf_quantizer.quantization_config.weight_block_size
        for dim, size in zip((-2, -1), block, strict=True) if block and scales.ndim > 1 else ():
            length = quantized.shape[dim]
            if length % size and scales.shape[dim] == length // size + 1:
                scales = scales.index_select(dim, torch.arange(length) // size)
        return super()._dequantize_one(quantized, scales, output_dtype)
