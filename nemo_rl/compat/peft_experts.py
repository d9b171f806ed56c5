"""How peft 0.22 holds the factors of stacked experts, for the export of an adapter.

peft adapts a stacked matrix through `target_parameters`. It wraps the experts' module once for each matrix, and
flattens the factors of all experts into two linear layers. It documents neither the nesting nor the flattening.
"""

from typing import Any

from torch import Tensor, nn


def wrapper_of(model: nn.Module, matrix: str) -> Any:
    """The layer with which peft has wrapped the stacked matrix of this full name."""
    module_name, _, parameter_name = matrix.rpartition(".")
    wrapper: Any = model.get_submodule(module_name)
    while wrapper.parameter_name != parameter_name:
        wrapper = wrapper.base_layer
    return wrapper


def flat_factors(wrapper: Any, down: Tensor, up: Tensor, is_transposed: bool) -> tuple[Tensor, Tensor]:
    """The weights of a wrapper's `lora_A` and `lora_B`.

    Args:
        wrapper: From `wrapper_of`.
        down: [experts, rank, inputs].
        up: [experts, outputs, rank].
        is_transposed: Whether the model stores the matrix as [experts, inputs, outputs].
    """
    # Llama 4 does not declare that it stores the transpose, so peft takes its inputs for outputs.
    if is_transposed and not getattr(wrapper.get_base_layer(), "is_transposed", False):
        down, up = up.mT, down.mT
    # A's rows go by expert and then by rank, but B's columns by rank and then by expert.
    return down.flatten(0, 1).contiguous(), up.permute(1, 2, 0).flatten(1).contiguous()
