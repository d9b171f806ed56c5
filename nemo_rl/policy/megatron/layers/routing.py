"""The routers of a mixture of experts. Each can replay the sampler's choices, count the load and balance it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from nemo_rl.base.upload import upload
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.packing.layout import Layout
from nemo_rl.policy.megatron.builder import LayerBuilder
from nemo_rl.policy.megatron.layers.aux_loss import AuxLoss

_TINY = 1e-20  # keeps a sum of sigmoids from being zero, as in transformers


@dataclass(frozen=True)
class RoutingTotals:
    """The statistics that the routers accumulate in a training pass."""

    load: Tensor  # [layers with experts, experts]: the tokens that each expert got, in the whole pass
    aux_loss: AuxLoss | None  # of one microbatch


@dataclass(frozen=True)
class RoutingInputs:
    """What the routers need to know of a microbatch. The rows are those that this rank routes."""

    # [rows, layers with experts, choices]: the sampler's experts, with -1 where the router chooses
    replayed: Tensor | None
    multiplicities: Tensor  # [rows]: how many sequences each row stands for
    totals: RoutingTotals | None

    @classmethod
    def of(cls, layout: Layout, sequence_group: RankGroup, totals: RoutingTotals | None, device: torch.device) -> Self:
        """Upload this rank's rows of `layout`. Under sequence parallelism, `sequence_group` splits the rows."""

        def local_rows(by_token: Tensor) -> Tensor:
            rows = by_token.flatten(0, 1)
            if sequence_group:
                rows = rows.chunk(sequence_group.size())[sequence_group.rank()]
            return upload(rows, device)

        replayed = None if layout.experts is None else local_rows(layout.experts)
        return cls(replayed, local_rows(layout.multiplicities), totals)


class Router(nn.Module, ABC):
    """Chooses `top_k` experts for each row. A subclass has the formulas, from float32 logits [rows, experts]."""

    def __init__(self, build: LayerBuilder, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.weight = build.parameter("weight")
        self.bias = build.parameter("bias") if build.has("bias") else None
        self._index = build.index_among_expert_layers()

    @abstractmethod
    def preferences(self, logits: Tensor) -> Tensor:
        """[rows, experts]: the values whose largest are chosen."""

    @abstractmethod
    def routing_weights(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """[rows, choices]: the factors on the outputs of the `chosen` experts."""

    @abstractmethod
    def probabilities(self, logits: Tensor) -> Tensor:
        """[rows, experts]: the distribution that the auxiliary loss balances."""

    @torch.compiler.disable  # it adds to the totals in place
    def forward(self, hidden: Tensor, inputs: RoutingInputs) -> tuple[Tensor, Tensor]:
        """Return the indices of each row's experts, and their weights. Both are [rows, choices]."""
        logits = linear(hidden.float(), self.weight.float(), None if self.bias is None else self.bias.float())
        chosen = self.preferences(logits.detach()).topk(self.top_k).indices
        if inputs.replayed is not None:
            replayed = inputs.replayed[:, self._index].long()
            chosen = torch.where((replayed < 0).any(1, keepdim=True), chosen, replayed)
        weights = self.routing_weights(logits, chosen)

        # With activation checkpointing a layer runs twice. Only the second run has gradients, and only that counts.
        totals = inputs.totals
        if totals is not None and torch.is_grad_enabled():
            counts = inputs.multiplicities[:, None].expand_as(chosen)
            totals.load[self._index].scatter_add_(0, chosen.flatten(), counts.flatten())
            if totals.aux_loss is not None:
                weights = totals.aux_loss.attach(weights, chosen, self.probabilities(logits), len(totals.load))
        return chosen, weights


class SoftmaxRouter(Router):
    """Weights are a softmax over all experts or, with `normalise`, over the chosen ones."""

    def __init__(self, build: LayerBuilder, top_k: int, normalise: bool) -> None:
        super().__init__(build, top_k)
        self._normalise = normalise

    def preferences(self, logits: Tensor) -> Tensor:
        return logits

    def routing_weights(self, logits: Tensor, chosen: Tensor) -> Tensor:
        if self._normalise:
            return logits.gather(1, chosen).softmax(1)
        return logits.softmax(1).gather(1, chosen)

    def probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)


class GroupedSigmoidRouter(Router):
    """DeepSeek-V3's router. It first chooses groups of experts, by the two best scores in each, and then experts.

    A bias shifts the choice, but not the weights. The bias is not trained, and stays in float32.
    """

    choice_bias: Tensor

    def __init__(self, build: LayerBuilder, hf_config: Any) -> None:
        super().__init__(build, hf_config.num_experts_per_tok)
        self.register_buffer("choice_bias", build.buffer("e_score_correction_bias"))
        self._groups = hf_config.n_group
        self._chosen_groups = hf_config.topk_group
        self._normalise = hf_config.norm_topk_prob
        self._scale = hf_config.routed_scaling_factor

    def preferences(self, logits: Tensor) -> Tensor:
        scores = logits.sigmoid() + self.choice_bias
        if self._chosen_groups == self._groups:
            return scores
        by_group = scores.unflatten(1, (self._groups, -1))
        group_scores = by_group.topk(2).values.sum(2)
        best_groups = group_scores.topk(self._chosen_groups).indices
        is_left_out = torch.ones_like(group_scores, dtype=torch.bool).scatter_(1, best_groups, False)
        return by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)

    def routing_weights(self, logits: Tensor, chosen: Tensor) -> Tensor:
        weights = logits.gather(1, chosen).sigmoid()
        return self._scale * (_normalised(weights) if self._normalise else weights)

    def probabilities(self, logits: Tensor) -> Tensor:
        return _normalised(logits.sigmoid())


def _normalised(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + _TINY)
