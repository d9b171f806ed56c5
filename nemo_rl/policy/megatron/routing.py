"""Choosing each token's experts, or replaying the sampler's choice, and counting what was chosen."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.nn.collectives import RankGroup
from nemo_rl.packing.layout import Layout
from nemo_rl.policy.megatron.aux_loss import AuxLoss


@dataclass(frozen=True)
class Tally:
    """What the routers add to in a training pass."""

    load: Tensor  # [layers, experts], of the whole pass
    aux_loss: AuxLoss | None  # of one microbatch


@dataclass(frozen=True)
class Routing:
    """What the routers need of a microbatch. Its rows are those that this rank routes."""

    replayed: Tensor | None  # [rows, layers, choices], with -1 where the router chooses
    multiplicities: Tensor  # [rows]
    tally: Tally | None

    @classmethod
    def of(cls, layout: Layout, sequence_group: RankGroup, tally: Tally | None, device: torch.device) -> Self:
        def own(by_token: Tensor) -> Tensor:
            rows = by_token.flatten(0, 1)
            return upload(rows.chunk(sequence_group.size())[sequence_group.rank()] if sequence_group else rows, device)

        return cls(None if layout.experts is None else own(layout.experts), own(layout.multiplicities), tally)


class ReplayingRouter(TopKRouter):
    layer_number: Any  # from 1, over all stages

    def routing(self, logits: Tensor, *_: Any, **inputs: Any) -> tuple[Tensor, Tensor]:
        """Return each expert's weight for each row, and whether it is chosen. Both are [rows, experts]."""
        routing: Routing = inputs["packed_seq_params"].routing
        logits, layer = logits.flatten(0, -2), self.layer_number - 1
        chosen = logits.topk(self.topk).indices
        if routing.replayed is not None:
            given = routing.replayed[:, layer].long()
            chosen = torch.where((given < 0).any(1, keepdim=True), chosen, given)
        weights, is_chosen = topk_routing_with_score_function(
            logits, self.topk, use_pre_softmax=self.config.moe_router_pre_softmax, precomputed_indices=chosen
        )
        # Under recomputation only the second forward has gradients, and only that one counts.
        if (tally := routing.tally) is not None and torch.is_grad_enabled():
            tally.load[layer].add_((is_chosen * routing.multiplicities[:, None]).sum(0))
            if tally.aux_loss is not None:
                weights = tally.aux_loss.attach(weights, logits, is_chosen, self.config)
        return weights, is_chosen
