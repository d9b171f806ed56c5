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
from nemo_rl.generation.prompt_images import PromptImages
from nemo_rl.nn.config import LoRAConfig
from nemo_rl.nn.cpu_layers import use_cpu_layers
from nemo_rl.nn.kernels.native import products

_logger = logging.getLogger(__name__)


def has_native_kernels(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels of `nn/kernels/native` suit this device and dtype, and work. It warns if they fail."""
    return device.type == "cpu" and dtype == torch.float32 and _passes(products.fault())


def choose_decoder(
    model: Any,
    factors: Mapping[str, Tensor],
    adapter: LoRAConfig | None,
    with_experts: bool,
    is_fused: bool,
    images: PromptImages | None = None,
) -> Decoder[Any]:
    """The paged decoder if it covers the model and passes its check, and otherwise the general one.

    `factors` are those of the `adapter`, by name. With `with_experts`, states record the experts that each token was
    routed to. `is_fused` allows Triton on a GPU, and the native kernels on a CPU.
    """
    is_on_gpu = model.device.type == "cuda"
    if not is_on_gpu:
        use_cpu_layers(model, native=is_fused)
    if is_fused and covers(model):
        recorder = CudaRecorder(model.device) if is_on_gpu else CpuRecorder()
        paged = PagedDecoder(model, recorder, factors, lora_scale=adapter.scale if adapter else 1.0, images=images)
        if _passes(paged.fault()):
            return paged
    return GeneralDecoder(model, with_experts, images)


def _passes(fault: str | None) -> bool:
    if fault:
        _logger.warning(f"Fast decoding fails ({fault}). Using the model's own forward, which is slower.")
    return not fault
