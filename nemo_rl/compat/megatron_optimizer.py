"""Reaching into Megatron-Core 0.21's distributed optimizer, for `policy/megatron/optimizer.py`."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn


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
