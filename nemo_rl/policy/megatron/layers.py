"""The modules that we put into Megatron's model: packed attention, RMSNorm, LoRA, and other matrix products.

Megatron's versions either need Transformer Engine or cannot share prefixes. Hidden states are [rows, 1, hidden], as a
microbatch is always one packed row. The modules for a mixture of experts are in `experts.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.compat.megatron_layers import replace_linear_product
from nemo_rl.nn import collectives, cpu_layers
from nemo_rl.nn.attention import attend
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.nn.fp8 import fp8_recipe
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.policy.megatron.mapping import interleave, separate

type _Product = Callable[[Tensor, Tensor], Tensor]  # from inputs and a weight to outputs, as `linear`


@dataclass
class PackedInputs(PackedSeqParams):
    """A microbatch's inputs to our modules. Megatron hands it to every layer, also when it recomputes one."""

    segments: Any = None  # `packing.segments.Segments`, on the device
    context: RankGroup = None  # the context-parallel group
    rotation: Any = None  # RoPE's cosines and sines, each [rows, dim]
    recurrences: Any = None  # `nn.recurrent.Recurrences`
    routing: Any = None  # `experts.RoutingInputs`, in a mixture of experts
    features: Any = None  # `images.PlacedFeatures`, if the microbatch has images


@dataclass(frozen=True)
class JoinedLinear:
    """Describes one of Megatron's linear layers as the transformers layers, or *parts*, that it joins."""

    rows: list[int]  # each part's number of outputs on this rank
    groups: int  # each part is cut into this many groups of rows, and the parts alternate group by group
    is_column_parallel: bool  # whether tensor parallelism splits the outputs, and not the inputs
    chosen: list[int]  # the indices of the parts that get an adapter, or run in FP8


class Attention(nn.Module):
    """RoPE and packed attention. Megatron's RoPE derives positions from offsets, but our segments start anywhere."""

    def __init__(self, kernels: Kernels, window: int | None, *, softmax_scale: float, **_: Any) -> None:
        super().__init__()
        self.kernels = kernels
        self.window = window
        self.scale = softmax_scale

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: PackedInputs, **__: Any
    ) -> Tensor:
        """Query, key and value are [rows, 1, heads, dim]; the result is [rows, 1, heads * dim]."""
        pack = packed_seq_params
        rotated = self.kernels.rope(query.transpose(0, 1), key.transpose(0, 1), *pack.rotation)
        query, key = (states.squeeze(0) for states in rotated)
        output = attend(
            query,
            key,
            value.squeeze(1),
            pack.segments,
            self.scale,
            self.window,
            context=pack.context,
            fused=self.kernels.are_fused,
        )
        return output.flatten(1)[:, None]


class Norm(nn.Module):
    """An RMSNorm that scales by `offset` plus its weight. Megatron 0.21's refuses sequence parallelism."""

    def __init__(self, kernels: Kernels, offset: float, config: Any, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__()
        self.kernels = kernels
        self.offset = offset
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        _sum_gradient_if_sequence_parallel(self.weight, config)

    def forward(self, states: Tensor) -> Tensor:
        return self.kernels.rms_norm(states, self.weight, self.eps, self.offset)


class Adapter(nn.Module):
    """LoRA on one of Megatron's linear layers. Each chosen part has a pair of factors, as it would under peft."""

    def __init__(self, layer: Any, joined: JoinedLinear, rank: int) -> None:
        super().__init__()
        self.down = nn.ParameterDict()  # by the index of the part, as is `up`
        self.up = nn.ParameterDict()
        for part in joined.chosen:
            self.down[str(part)] = layer.weight.new_empty(rank, layer.weight.shape[1])
            self.up[str(part)] = layer.weight.new_empty(joined.rows[part], rank)
        self.scale = 1.0
        self._joined = joined
        self._group = layer.tp_group
        self._sequence_parallel = layer.config.sequence_parallel
        replicated_factors = self.down if joined.is_column_parallel else self.up
        for factor in replicated_factors.values():
            _sum_gradient_if_sequence_parallel(factor, layer.config)

    def add_to(self, layer: nn.Module, inputs: tuple[Tensor], output: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        """The layer's forward hook, which adds the low-rank update to its output."""
        if not self.scale:
            return output
        # [rows, 1, chosen parts * rank]. The layer's collective runs on this tensor, as it is the smallest.
        low_rank = linear(inputs[0], torch.cat(list(self.down.values())))
        low_rank = self._collective()(low_rank, self._group) * self.scale
        low_rank_by_part = dict(zip(self._joined.chosen, low_rank.chunk(len(self.up), -1), strict=True))
        updates = []
        for part, rows in enumerate(self._joined.rows):
            if part in low_rank_by_part:
                updates.append(linear(low_rank_by_part[part], self.up[str(part)]))
            else:
                updates.append(low_rank.new_zeros(*low_rank.shape[:-1], rows))
        states, bias = output
        return states + interleave(updates, self._joined.groups, dim=low_rank.ndim - 1), bias

    def _collective(self) -> Callable[[Tensor, RankGroup], Tensor]:
        if self._joined.is_column_parallel:
            return collectives.all_gather if self._sequence_parallel else collectives.copy_to_group
        return collectives.reduce_scatter if self._sequence_parallel else collectives.reduce_from_group


def _sum_gradient_if_sequence_parallel(parameter: Tensor, config: Any) -> None:
    """Mark a replicated parameter, whose gradient Megatron must sum if each rank sees only some of the tokens."""
    vars(parameter)["sequence_parallel"] = config.sequence_parallel


def use_cpu_layers(model: nn.Module) -> None:
    """Use the faster layers of `nn/cpu_layers.py`. They do no collectives, so they rule out tensor parallelism."""

    def product(input: Tensor, weight: Tensor, bias: Tensor | None, **_: Any) -> Tensor:
        return cpu_layers.linear(input, weight, bias)

    for module in model.modules():
        if isinstance(module, ColumnParallelLinear | RowParallelLinear):
            replace_linear_product(module, product)
        elif isinstance(module, VocabParallelEmbedding):
            module.forward = partial(cpu_layers.run_embedding, module)  # type: ignore[method-assign]


def convert_to_fp8(layer: Any, joined: JoinedLinear, device: torch.device, section: str) -> None:
    """Run the chosen parts of a linear layer in FP8, through torchao. Megatron's FP8 needs Transformer Engine."""
    product = _fp8_product(device, section)
    if len(joined.chosen) < len(joined.rows):
        product = partial(_product_by_part, product, joined)
    replace_linear_product(layer, partial(_parallel_linear, product))


def _parallel_linear(
    product: _Product,
    *,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    sequence_parallel: bool,
    allreduce_dgrad: bool,
    tp_group: RankGroup,
    **_: Any,
) -> Tensor:
    if sequence_parallel:
        input = collectives.all_gather(input, tp_group)
    if allreduce_dgrad:
        input = collectives.copy_to_group(input, tp_group)
    output = product(input, weight)
    return output if bias is None else output + bias


def _product_by_part(chosen_product: _Product, joined: JoinedLinear, inputs: Tensor, weight: Tensor) -> Tensor:
    """Compute the chosen parts with `chosen_product`, and the others with `linear`."""
    outputs = []
    for part, part_weight in enumerate(separate(weight, joined.rows, joined.groups, dim=0)):
        product = chosen_product if part in joined.chosen else linear
        outputs.append(product(inputs, part_weight))
    return interleave(outputs, joined.groups, dim=inputs.ndim - 1)


@cache
def _fp8_product(device: torch.device, section: str) -> _Product:
    recipe = fp8_recipe(device, section)
    from torchao.float8.float8_linear import Float8Linear, matmul_with_hp_or_float8_args

    matmul_config = Float8Linear(1, 1, device="meta", config=recipe).linear_mm_config
    return lambda inputs, weight: matmul_with_hp_or_float8_args.apply(inputs, weight.T, matmul_config, recipe)
