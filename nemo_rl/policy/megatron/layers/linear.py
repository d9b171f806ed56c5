"""A linear layer that joins several of transformers', with LoRA, and the matrix products that it may run on."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.nn import collectives
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.nn.fp8 import fp8_recipe

type Product = Callable[[Tensor, Tensor], Tensor]  # from inputs and a weight to outputs, as `linear`
type Split = Literal["outputs", "inputs"]  # the side of a layer that tensor parallelism splits


class Adapter(nn.Module):
    """LoRA on a `Linear`. Each adapted part has a pair of factors, as it would under peft."""

    def __init__(
        self,
        factors: Mapping[int, tuple[nn.Parameter, nn.Parameter]],
        sizes: Sequence[int],
        collective: Callable[[Tensor], Tensor],
    ) -> None:
        """`factors` has down and up by the index of the part. `sizes` has each part's outputs on this rank.

        `collective` is that of the layer. It runs between the factors, where the tensor is smallest.
        """
        super().__init__()
        self.down = nn.ParameterList(down for down, _ in factors.values())
        self.up = nn.ParameterList(up for _, up in factors.values())
        self.scale = 1.0
        self._parts = list(factors)
        self._sizes = sizes
        self._collective = collective

    def forward(self, inputs: Tensor) -> Tensor:
        low_rank = self._collective(linear(inputs, torch.cat(list(self.down)))) * self.scale
        low_rank_by_part = low_rank.chunk(len(self._parts), -1)
        updates = []
        for part, size in enumerate(self._sizes):
            if part in self._parts:
                index = self._parts.index(part)
                updates.append(linear(low_rank_by_part[index], self.up[index]))
            else:
                updates.append(low_rank.new_zeros(len(low_rank), size))
        return torch.cat(updates, -1)


class Linear(nn.Module):
    """One or more of transformers' linear layers, its *parts*, whose outputs lie side by side.

    Attributes:
        sizes: the number of outputs that this rank has of each part, or of each section of a part that has sections.
    """

    def __init__(self, layer: nn.Module, sizes: list[int], adapter: Adapter | None) -> None:
        """`layer` is Megatron's column- or row-parallel layer, or a `ReplicatedLayer`."""
        super().__init__()
        self.layer = layer
        self.sizes = sizes
        self.adapter = adapter

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, _ = self.layer(inputs)
        if self.adapter is not None and self.adapter.scale:
            outputs = outputs + self.adapter(inputs)
        return outputs


class ReplicatedLayer(nn.Module):
    """A linear layer that every tensor-parallel rank has whole. Its results have the form of Megatron's."""

    def __init__(self, weight: nn.Parameter, bias: nn.Parameter | None, product: Product) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self._product = product

    def forward(self, inputs: Tensor) -> tuple[Tensor, None]:
        outputs = self._product(inputs, self.weight)
        return outputs if self.bias is None else outputs + self.bias, None


def parallel_product(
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
    """`product` in the form that `compat.megatron_layers.replace_linear_product` takes."""
    if sequence_parallel:
        input = collectives.all_gather(input, tp_group)
    if allreduce_dgrad:
        input = collectives.copy_to_group(input, tp_group)
    output = product(input, weight)
    return output if bias is None else output + bias


def product_by_part(products: Sequence[Product], sizes: list[int], inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute each part of a joined layer with a different product."""
    parts = zip(products, weight.split(sizes), strict=True)
    return torch.cat([product(inputs, part_weight) for product, part_weight in parts], -1)


@cache
def fp8_product(device: torch.device, section: str) -> Product:
    """torchao's product in FP8. Megatron's FP8 needs Transformer Engine."""
    recipe = fp8_recipe(device, section)
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    matmul_config = Float8Linear(1, 1, device="meta", config=recipe).linear_mm_config
    return lambda inputs, weight: matmul_with_hp_or_float8_args.apply(inputs, weight.T, matmul_config, recipe)
