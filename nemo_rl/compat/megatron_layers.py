"""The private hooks and marks of Megatron-Core 0.21 that `policy/megatron/builder.py` needs, on any device."""

from collections.abc import Callable
from typing import Any

from torch import Tensor


def replace_linear_product(layer: Any, product: Callable[..., Tensor]) -> None:
    """Make a column- or row-parallel layer compute its matrix product with `product`.

    Megatron has no public hook for this. `product` gets the keyword arguments `input`, `weight`, `bias`,
    `sequence_parallel`, `allreduce_dgrad` and `tp_group`, among others. It must do the collective that comes before
    the product. The layer keeps its parameters, and the collective that comes after.
    """
    layer._forward_impl = product


def sum_gradient_over_tensor_ranks(parameter: Tensor) -> None:
    """Mark a replicated parameter of which each tensor-parallel rank computes only a part of the gradient."""
    vars(parameter)["sum_gradients_across_tp_domain"] = True


def mark_expert_parameter(parameter: Tensor, settings: Any) -> None:
    """Have Megatron reduce a parameter's gradient over the ranks that hold the same experts, if these are other ranks
    than for dense parameters. `settings` is Megatron's `TransformerConfig`."""
    is_split_alike = settings.expert_tensor_parallel_size == settings.tensor_model_parallel_size
    vars(parameter)["allreduce"] = is_split_alike and settings.expert_model_parallel_size == 1
