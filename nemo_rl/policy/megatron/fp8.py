"""FP8 matrix products in Megatron's linear layers, through torchao. Megatron's own FP8 needs Transformer Engine."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from nemo_rl.nn import collectives
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.nn.fp8 import fp8_recipe
from nemo_rl.policy.megatron.mapping import Parts, interleave, separate

type Product = Callable[[Tensor, Tensor], Tensor]


def convert_to_fp8(layer: Any, parts: Parts, device: torch.device) -> None:
    """Run the chosen parts in FP8. The layer keeps its parameters, and the collective that follows its product."""
    products = [_fp8_product(device) if part in parts.chosen else linear for part in range(len(parts.rows))]
    layer._forward_impl = partial(
        _forward, products[0] if len({*products}) == 1 else partial(_by_part, products, parts)
    )


def _forward(
    product: Product,
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sequence_parallel: bool,
    allreduce_dgrad: bool,
    tp_group: RankGroup,
    **_: Any,
) -> Tensor:
    input = collectives.all_gather(input, tp_group if sequence_parallel else None)
    output = product(collectives.copy_to_group(input, tp_group if allreduce_dgrad else None), weight)
    return output if bias is None else output + bias


def _by_part(products: list[Product], parts: Parts, inputs: Tensor, weight: Tensor) -> Tensor:
    weights = separate(weight, parts.rows, parts.groups, dim=0)
    outputs = [product(inputs, own) for product, own in zip(products, weights, strict=True)]
    return interleave(outputs, parts.groups, dim=inputs.ndim - 1)


@cache
def _fp8_product(device: torch.device) -> Product:
    recipe = fp8_recipe(device)
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    settings = Float8Linear(1, 1, device="meta", config=recipe).linear_mm_config
    return lambda inputs, weight: matmul_with_hp_or_float8_args.apply(inputs, weight.T, settings, recipe)
