"""Reaching into Megatron-Core 0.21's distributed optimizer, and into torch's fused optimizers (2.11 to 2.14).

`policy/megatron/optimizer.py` needs both.
"""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer


def master_shards(distributed_optimizer: Any) -> Iterator[tuple[nn.Parameter, Tensor, slice]]:
    """For each span of a parameter that this rank updates, yield (parameter, float32 master weights, span).

    Megatron has no public way to ask which span of the flattened parameter a master covers.
    """
    parameter_groups = distributed_optimizer.model_fp32_groups + distributed_optimizer.model_float16_groups
    master_groups = distributed_optimizer.shard_fp32_groups + distributed_optimizer.shard_fp32_from_float16_groups
    for parameters, masters in zip(parameter_groups, master_groups, strict=True):
        for parameter, master in zip(parameters, masters, strict=True):
            span = distributed_optimizer._get_model_param_range_map(parameter)["param"]
            yield parameter, master, slice(span.start, span.end)


def can_divide_gradients(optimizer: Optimizer) -> bool:
    """Whether `set_gradient_divisor` works. torch's fused optimizers offer it, for `torch.amp.GradScaler`."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


def set_gradient_divisor(optimizer: Optimizer, divisor: Tensor | None) -> None:
    """Have a fused optimizer divide the gradients by a scalar inside its step. None turns that off."""
    vars(optimizer)["grad_scale"] = divisor
