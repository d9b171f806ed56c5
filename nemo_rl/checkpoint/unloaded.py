"""The tensors of a starting model that transformers does not load, such as its layers for multi-token prediction."""

import json
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from nemo_rl.checkpoint.source_files import CONFIG, config_files
from nemo_rl.errors import UserError
from nemo_rl.nn import pretrained, quantised
from nemo_rl.nn.weight_files import Box, StoredTensor

_SCALES = ("_scale_inv", "_scale", "_scales")


def plain_tensors(model_name: str, unloaded: Mapping[str, StoredTensor], dtype: torch.dtype) -> dict[str, StoredTensor]:
    """The tensors as they are stored. An export is never quantised, so FP8 weights become `dtype`, without scales."""
    if not (unloaded and pretrained.is_quantised(model_name)):
        return dict(unloaded)
    settings = json.loads(config_files(model_name)[CONFIG])
    block = (settings.get("quantization_config") or settings["text_config"]["quantization_config"]).get(
        "weight_block_size"
    )
    tensors = {}
    for name, stored in unloaded.items():
        if name.endswith(_SCALES):
            continue
        if scales := unloaded.get(f"{name}_scale_inv"):
            stored = StoredTensor(stored.shape, dtype, partial(_dequantised, stored, scales, block, dtype))
        elif stored.dtype in (torch.float8_e4m3fn, torch.uint8):
            raise UserError(f"{model_name} has no weight_scale_inv for {name}. {quantised.REMEDY}")
        tensors[name] = stored
    return tensors


def _dequantised(
    weight: StoredTensor, scales: StoredTensor, block: Sequence[int] | None, dtype: torch.dtype, box: Box
) -> Tensor:
    """There is one scale for the whole weight, or one for each block of rows and columns."""
    factors = scales.whole().float()
    if block and factors.ndim > 1:
        for dim, size in zip((-2, -1), block, strict=True):
            factors = factors.index_select(dim, torch.arange(weight.shape[dim]) // size)
    return (weight.whole().float() * factors).to(dtype)[box]
