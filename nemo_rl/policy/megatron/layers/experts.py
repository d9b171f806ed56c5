"""A mixture of experts. `routing.py` chooses the experts, and `dispatch.py` moves the tokens to them.

A rank's experts have stacked weights, and run in grouped matrix products. Without Transformer Engine, Megatron's run
one after another.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.activations import ACT2FN

from nemo_rl.nn.collectives import copy_to_group
from nemo_rl.nn.expert_lora import adapter_output
from nemo_rl.nn.experts import grouped_linear
from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.layers.decoder import PackedInputs
from nemo_rl.policy.megatron.layers.dispatch import run_experts
from nemo_rl.policy.megatron.layers.linear import Split
from nemo_rl.policy.megatron.layers.mlp import Activation, gated
from nemo_rl.policy.megatron.layers.routing import Router


class MixtureOfExperts(nn.Module):
    """A mixer that adds the outputs of each token's chosen experts to that of any `shared` mixer."""

    def __init__(self, router: Router, experts: nn.Module, shared: nn.Module | None = None) -> None:
        super().__init__()
        self.router = router
        self.experts = experts
        self.shared = shared

    def forward(self, hidden: Tensor, pack: PackedInputs) -> Tensor:
        output = self.experts(hidden, *self.router(hidden, pack.routing))
        return output if self.shared is None else output + self.shared(hidden, pack)


class StackedLinear(nn.Module):
    """One linear layer of all of a rank's experts, with any bias and LoRA adapter.

    Attributes:
        scale: the factor on the adapter's output.
    """

    def __init__(
        self, build: LayerBuilder, name: str, split: Split, sections: tuple[int, ...] = (), transposed: bool = False
    ) -> None:
        """Build it from transformers' tensor `name`, and from `name`_bias if that exists.

        Args:
            build: the builder of the experts' module.
            name: of a tensor [experts, outputs, inputs].
            split: the side that expert tensor parallelism splits.
            sections: the sizes of the matrices that the tensor joins along its outputs, each of which is split.
            transposed: whether the tensor is [experts, inputs, outputs].
        """
        super().__init__()
        self._splits_outputs = splits_outputs = split == "outputs"
        self._transposed = transposed
        self._group = build.expert_groups.tensor
        self.weight = build.expert_parameter(name, 1 if splits_outputs != transposed else 2, sections)
        self.bias = None
        if build.has(f"{name}_bias"):
            self.bias = build.expert_parameter(f"{name}_bias", 1 if splits_outputs else None, sections)
        self.down = None
        self.up = None
        if factors := build.factor_names(name):
            self.down = build.expert_parameter(factors[0], None if splits_outputs else 2)
            self.up = build.expert_parameter(factors[1], 1 if splits_outputs else None, sections)
        self.scale = 1.0

    def forward(self, rows: Tensor, ends: Tensor, bias_factors: Tensor | None = None) -> Tensor:
        """Each expert's rows stop at `ends`. `bias_factors` [rows] scales the bias."""
        outputs = grouped_linear(rows, self.weight.mT if self._transposed else self.weight, ends)
        if self.down is not None and self.up is not None and self.scale:
            # The factor that is not split gets a part of its gradient from each rank.
            down = copy_to_group(self.down, self._group) if self._splits_outputs else self.down
            up = self.up if self._splits_outputs else copy_to_group(self.up, self._group)
            outputs = outputs + adapter_output(down, up, self.scale, rows, ends)
        if self.bias is not None:
            outputs = outputs + self._bias_of_rows(self.bias, len(rows), ends, bias_factors)
        return outputs

    def _bias_of_rows(self, bias: Tensor, num_rows: int, ends: Tensor, factors: Tensor | None) -> Tensor:
        if not self._splits_outputs:  # the ranks' outputs will be summed, so only the first adds the bias
            bias = copy_to_group(bias, self._group) * (self._group.rank() == 0)
        # A product with a one-hot matrix, because the backward of a lookup would add atomically.
        indices = torch.arange(num_rows, device=ends.device)[:, None]
        one_hot = (pad(ends[:-1], (1, 0)) <= indices) & (indices < ends)
        selection = one_hot if factors is None else one_hot * factors[:, None]
        return selection.to(bias.dtype) @ bias


class Experts(nn.Module):
    """A layer's routed experts, each of which computes `down_proj(activation(up_proj(token)))`."""

    def __init__(
        self, build: LayerBuilder, up_proj: StackedLinear, activation: Activation, down_proj: StackedLinear
    ) -> None:
        super().__init__()
        self.up_proj = up_proj
        self.activation = activation
        self.down_proj = down_proj
        self._groups = build.expert_groups
        self._num_experts = len(up_proj.weight) * build.expert_groups.expert.size()

    @classmethod
    def of(cls, build: LayerBuilder, activation: str) -> "Experts":
        """Experts in transformers' usual form: `down_proj`, after `gate_up_proj` if they are gated, or `up_proj`."""
        down_proj = StackedLinear(build, "down_proj", split="inputs")
        if not build.has("gate_up_proj"):
            return cls(build, StackedLinear(build, "up_proj", split="outputs"), ACT2FN[activation], down_proj)
        units = build.shape("down_proj")[2]
        gate_up_proj = StackedLinear(build, "gate_up_proj", split="outputs", sections=(units, units))
        return cls(build, gate_up_proj, gated(activation, build.uncompiled_kernels), down_proj)

    @torch.compiler.disable  # the number of rows that arrive differs from call to call
    def forward(self, hidden: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The arguments and the result are those of `dispatch.run_experts`."""
        return run_experts(self._run_local_experts, self._num_experts, self._groups, hidden, chosen, weights)

    def _run_local_experts(self, rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)
        is_empty = len(rows) == 0
        if is_empty:  # kernels take no empty input, yet backward must pass here for the other ranks' collectives
            rows = pad(rows, (0, 0, 0, 1))
            weights = pad(weights, (0, 1))
            ends = ends + 1
        units = self.activation(self.up_proj(rows, ends))
        # Weighting the units, and not the outputs, saves keeping the outputs for backward.
        outputs = self.down_proj((units * weights[:, None]).to(rows.dtype), ends, bias_factors=weights)
        return outputs[:0] if is_empty else outputs
