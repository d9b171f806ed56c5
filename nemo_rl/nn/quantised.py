"""Reading a quantised model's files as plain weights, through transformers' own dequantisation."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.integrations import finegrained_fp8

from nemo_rl.errors import UserError

METHODS = ("fp8", "mxfp4")
REMEDY = "Give the unquantised model that it was made from."
_WEIGHT_SCALE = re.compile(r"_(scale|scale_inv|scales)$")


def take_quantisation(config: PreTrainedConfig, name: str) -> dict[str, Any]:
    """Remove the config's `quantization_config`, and return it. It is empty for a plain model."""
    found = [vars(own).pop("quantization_config", None) for own in (config, config.get_text_config())]
    settings: dict[str, Any] = found[0] or found[1] or {}
    if settings and (method := settings.get("quant_method")) not in METHODS:
        raise UserError(
            f"policy.model_name={name} is quantised with {method or 'an unnamed method'}, and only "
            f"{' and '.join(METHODS)} can be read as trainable weights. {REMEDY}"
        )
    return settings


@contextmanager
def dequantising(config: PreTrainedConfig, settings: dict[str, Any]) -> Iterator[None]:
    """Inside, `from_pretrained` with this config turns files that are quantised with `settings` into plain weights."""
    if not settings:
        yield
        return
    config.quantization_config = settings | {"dequantize": True}
    vars(finegrained_fp8)["Fp8Dequantize"] = _Fp8Blocks
    try:
        yield
    finally:
        vars(finegrained_fp8)["Fp8Dequantize"] = _Fp8Blocks.__base__


def check_scales_were_used(unused: Collection[str], model: torch.nn.Module, name: str) -> None:
    """transformers takes a weight as it is if its scales have a name that it does not know."""
    weights = model.state_dict().keys()
    for key in sorted(unused):
        if (weight := _WEIGHT_SCALE.sub("", key)) != key and weight in weights:
            raise UserError(f"policy.model_name={name} has scales that cannot be applied, such as {key}. {REMEDY}")


class _Fp8Blocks(finegrained_fp8.Fp8Dequantize):
    """transformers 5.25 infers a block's size from the number of scales, which is wrong if the last block is short.

    DeepSeek-V3 has such a matrix in each layer: 576 rows, in blocks of 128.
    """

    def _dequantize_one(self, quantized: Tensor, scales: Tensor, output_dtype: torch.dtype | None = None) -> Tensor:
        block = self.hf_quantizer.quantization_config.weight_block_size
        for dim, size in zip((-2, -1), block, strict=True) if block and scales.ndim > 1 else ():
            length = quantized.shape[dim]
            if length % size and scales.shape[dim] == length // size + 1:
                scales = scales.index_select(dim, torch.arange(length) // size)
        return super()._dequantize_one(quantized, scales, output_dtype)
