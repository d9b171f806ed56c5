"""`LayerBuilder`, from which a family's modules get their parameters, by the names that transformers gives them.

One call, such as `build.column_linear("q_proj", "k_proj", "v_proj")`, both makes a module and states its weight
mapping. Sizes and biases follow from transformers' tensors, and LoRA, FP8 and the parallel layout from the config.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from nemo_rl.compat.megatron_layers import mark_expert_parameter, replace_linear_product, sum_gradient_over_tensor_ranks
from nemo_rl.errors import UserError, nearest
from nemo_rl.nn import collectives, cpu_layers, lora
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.weight_files import whole_box
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.megatron.layers import linear
from nemo_rl.policy.megatron.layers.decoder import Norm
from nemo_rl.policy.megatron.layers.dispatch import ExpertGroups
from nemo_rl.policy.megatron.layers.linear import Adapter, Linear, Product, Split
from nemo_rl.policy.megatron.mapping import ParameterMap, RankPosition, Rule, TensorSlice
from nemo_rl.policy.megatron.weights import Weights


@dataclass(frozen=True)
class BuildContext:
    """What all builders of one model on one rank share. They add to `rules` and `buffers`."""

    source: Weights
    norm_eps: float
    norm_offset: float
    config: PolicyConfig
    settings: Any  # Megatron's `TransformerConfig`
    device: torch.device
    kernels: Kernels
    tensor_group: dist.ProcessGroup
    expert_groups: ExpertGroups
    fp8_layers: Collection[str]
    on_cpu_layers: bool  # whether to use `nn/cpu_layers.py`
    rules: dict[nn.Parameter, Rule] = field(default_factory=dict)
    buffers: dict[str, Tensor] = field(default_factory=dict)  # by transformers' name

    def map(self, rule: Rule) -> ParameterMap:
        """This rank's pieces of a parameter."""
        if rule.by_expert:
            tensor, expert = self.expert_groups.tensor, self.expert_groups.expert
            position = RankPosition(tensor.rank(), tensor.size(), expert.rank(), expert.size())
        else:
            position = RankPosition(self.tensor_group.rank(), self.tensor_group.size())
        return rule.map(self.source.shapes, position)


class LayerBuilder:
    """Makes this rank's parts of one of transformers' modules. All names are relative to that module.

    Parameters are left without values, which `MegatronModel` then reads.

    Attributes:
        kernels: the operators to compute with. With `policy.compile` they are plain torch, which the compiler fuses.
        uncompiled_kernels: the same for code that is never compiled, such as experts.
        tensor_group: the ranks that divide the heads and MLP units.
        expert_groups: the ranks that divide the experts.
    """

    def __init__(self, context: BuildContext, prefix: str) -> None:
        self._context = context
        self._prefix = prefix
        self._is_sequence_parallel = context.config.parallelism.sequence
        self.kernels = PLAIN if context.config.compile else context.kernels
        self.uncompiled_kernels = context.kernels
        self.tensor_group = context.tensor_group
        self.expert_groups = context.expert_groups

    def under(self, name: str) -> "LayerBuilder":
        """The builder of a submodule, such as "self_attn"."""
        return LayerBuilder(self._context, f"{self._prefix}{name}.")

    def has(self, name: str) -> bool:
        """Whether transformers' module has this parameter, such as "q_norm.weight"."""
        return self._prefix + name in self._context.source.shapes

    def shape(self, name: str) -> torch.Size:
        """The shape of transformers' whole parameter. Raises UserError if there is none."""
        shapes = self._context.source.shapes
        if not self.has(name):
            missing = self._prefix + name
            raise UserError(
                f"This model has no {missing}, which its family on the Megatron worker asks for. "
                f"The nearest name is {nearest(missing, shapes)}."
            )
        return shapes[self._prefix + name]

    def column_linear(self, *names: str, sections: Mapping[str, tuple[int, ...]] | None = None) -> Linear:
        """Join linear layers that have the same input, and split their outputs by tensor parallelism.

        Where a layer's outputs are several things that must each be split, `sections` has their sizes, by its name.
        """
        return self._linear(names, "outputs", sections or {})

    def row_linear(self, name: str) -> Linear:
        """A linear layer whose inputs are split by tensor parallelism. It sums its outputs over the ranks."""
        return self._linear((name,), "inputs", {})

    def replicated_linear(self, name: str) -> Linear:
        """A linear layer that is not split."""
        return self._linear((name,), None, {})

    def norm(self, name: str, *, of_heads: bool = False, eps: float | None = None, offset: float | None = None) -> Norm:
        """An RMSNorm, by default with the family's `norm_eps` and `norm_offset`.

        With `of_heads`, it is applied to each of the heads that tensor parallelism splits.
        """
        context = self._context
        weight = self.parameter(f"{name}.weight")
        if of_heads:
            sum_gradient_over_tensor_ranks(weight)
        eps = context.norm_eps if eps is None else eps
        return Norm(weight, eps, context.norm_offset if offset is None else offset, self.kernels)

    def parameter(self, name: str, split_axis: int | None = None, sections: tuple[int, ...] = ()) -> nn.Parameter:
        """Any other parameter. Tensor parallelism splits `split_axis`, or each of its `sections`."""
        parameter = self._new_parameter(self._rule((name,), split_axis, {name: sections}))
        if split_axis is None and self._is_sequence_parallel:  # each rank then sees only some of the rows
            sum_gradient_over_tensor_ranks(parameter)
        return parameter

    def expert_parameter(self, name: str, split_axis: int | None, sections: tuple[int, ...] = ()) -> nn.Parameter:
        """A parameter whose first axis is the experts. Expert tensor parallelism splits `split_axis`."""
        parameter = self._new_parameter(self._rule((name,), split_axis, {name: sections}, by_expert=True))
        mark_expert_parameter(parameter, self._context.settings)
        return parameter

    def buffer(self, name: str) -> Tensor:
        """A tensor of the model's files that is not trained. Every rank has it whole, in transformers' dtype."""
        context = self._context
        name = self._prefix + name
        listed = context.source.buffers[name]
        values = context.source.read(TensorSlice(name, whole_box(listed.shape)))
        context.buffers[name] = values.to(context.device, listed.dtype, copy=True)
        return context.buffers[name]

    def factor_names(self, name: str) -> tuple[str, str] | None:
        """The names of the down and up factors of a layer's LoRA adapter, if it has one."""
        down, up = name + lora.DOWN_SUFFIX, name + lora.UP_SUFFIX
        return (down, up) if self.has(down) else None

    def share_rows(self) -> partial[Tensor]:
        """The collective that prepares hidden states for use in this rank's heads, as a column-parallel layer does."""
        collective = collectives.all_gather if self._is_sequence_parallel else collectives.copy_to_group
        return partial(collective, group=self.tensor_group)

    def index_among_expert_layers(self) -> int:
        """How many earlier layers have experts. Router replay and the log of expert load count layers so."""
        names = self._context.source.names
        return names.expert_layers.index(names.layer_of(self._prefix))

    def _rule(
        self, names: tuple[str, ...], axis: int | None, sections: Mapping[str, tuple[int, ...]], by_expert: bool = False
    ) -> Rule:
        for name in names:
            self.shape(name)  # which refuses a name that the model lacks
        parts = tuple(self._prefix + name for name in names)
        return Rule(parts, axis, {self._prefix + name: sizes for name, sizes in sections.items()}, by_expert)

    def _new_parameter(self, rule: Rule) -> nn.Parameter:
        context = self._context
        values = torch.empty(context.map(rule).shape, dtype=context.settings.params_dtype, device=context.device)
        parameter = nn.Parameter(values)
        context.rules[parameter] = rule
        return parameter

    def _linear(self, names: tuple[str, ...], split: Split | None, sections: Mapping[str, tuple[int, ...]]) -> Linear:
        context = self._context

        def rule_for(suffix: str, axis: int | None) -> Rule:
            sizes = {name + suffix: sizes for name, sizes in sections.items()}
            return self._rule(tuple(name + suffix for name in names), axis, sizes)

        weight_rule = rule_for(".weight", {"outputs": 0, "inputs": 1, None: None}[split])
        has_bias = self.has(f"{names[0]}.bias")
        outputs, inputs = zip(*(self.shape(f"{name}.weight") for name in names), strict=True)
        part_sizes = [size // context.tensor_group.size() if split == "outputs" else size for size in outputs]
        product = self._product(names, part_sizes)

        layer: Any
        if split is None:
            bias = self.parameter(f"{names[0]}.bias") if has_bias else None
            layer = linear.ReplicatedLayer(self.parameter(f"{names[0]}.weight"), bias, product or functional.linear)
        else:
            layer = _megatron_linear(split, inputs[0], sum(outputs), has_bias, context)
            context.rules[layer.weight] = weight_rule
            if has_bias:
                context.rules[layer.bias] = rule_for(".bias", 0 if split == "outputs" else None)
            if product is not None:
                replace_linear_product(layer, partial(linear.parallel_product, product))
        return Linear(layer, context.map(weight_rule).sizes, self._adapter(names, split, sections, part_sizes))

    def _product(self, names: tuple[str, ...], part_sizes: list[int]) -> Product | None:
        """The matrix product of a linear layer, or None for the default one."""
        context = self._context
        if context.on_cpu_layers:
            return cpu_layers.linear
        in_fp8 = [self._prefix + name in context.fp8_layers for name in names]
        if not any(in_fp8):
            return None
        fp8_product = linear.fp8_product(context.device, context.config.section)
        if all(in_fp8):
            return fp8_product
        products: list[Product] = [fp8_product if is_fp8 else functional.linear for is_fp8 in in_fp8]
        return partial(linear.product_by_part, products, part_sizes)

    def _adapter(
        self, names: tuple[str, ...], split: Split | None, sections: Mapping[str, tuple[int, ...]], sizes: list[int]
    ) -> Adapter | None:
        """The LoRA adapter of a linear layer, if any part has one. Only the factor on the split side is split."""
        factors = {}
        for part, name in enumerate(names):
            if factor_names := self.factor_names(name):
                down = self.parameter(factor_names[0], 1 if split == "inputs" else None)
                up = self.parameter(factor_names[1], 0 if split == "outputs" else None, sections.get(name, ()))
                factors[part] = (down, up)
        if not factors:
            return None
        if split == "outputs":
            return Adapter(factors, sizes, self.share_rows())
        reduce = collectives.reduce_scatter if self._is_sequence_parallel else collectives.reduce_from_group
        return Adapter(factors, sizes, partial(reduce, group=self.tensor_group if split else None))


def _megatron_linear(split: Split, inputs: int, outputs: int, has_bias: bool, context: BuildContext) -> nn.Module:
    # Not at the top, because the driver reads the families' settings without importing Megatron.
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    options: Any = {
        "config": context.settings,
        "tp_group": context.tensor_group,
        "init_method": None,
        "bias": has_bias,
        "skip_bias_add": False,
    }
    if split == "outputs":
        return ColumnParallelLinear(inputs, outputs, **options)
    return RowParallelLinear(inputs, outputs, input_is_parallel=True, **options)
