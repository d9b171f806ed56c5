"""Choosing the fastest decoder and kernels that are right for a model on its device."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nemo_rl.generation.decoder import Decoder
from nemo_rl.generation.general_decoder import GeneralDecoder
from nemo_rl.generation.paged.cpu_step import CpuRecorder
from nemo_rl.generation.paged.cuda_step import CudaRecorder
from nemo_rl.generation.paged.decoder import PagedDecoder
from nemo_rl.generation.paged.model import covers
from nemo_rl.generation.paged.step import Recorder
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.cpu_layers import use_cpu_layers
from nemo_rl.nn.kernels.native import products

_logger = logging.getLogger(__name__)


def choose_decoder(
    model: Any, factors: Mapping[str, Tensor], adapter: LoRAConfig | None, with_experts: bool, fused_kernels: bool
) -> Decoder[Any]:
    """The paged decoder if it covers the model and passes its check, and otherwise the general one.

    `factors` are those of the `adapter`, by name. `backends.engine_spec` documents the other arguments.
    """
    recorder: Recorder | None = None
    if model.device.type == "cuda":
        recorder = CudaRecorder(model.device) if fused_kernels else None
    else:
        has_native_kernels = fused_kernels and model.dtype == torch.float32 and _passes(products.fault())
        recorder = CpuRecorder() if has_native_kernels else None
        use_cpu_layers(model, native=has_native_kernels)

    if recorder and covers(model):
        paged = PagedDecoder(model, recorder, factors, lora_scale=adapter.scale if adapter else 1.0)
        if _passes(paged.fault()):
            return paged
    return GeneralDecoder(model, with_experts)


def _passes(fault: str | None) -> bool:
    if fault:
        _logger.warning(f"Fast decoding fails ({fault}). Using the model's own forward, which is slower.")
    return not fault
