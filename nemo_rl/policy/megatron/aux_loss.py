"""The auxiliary loss that evens out the load of a mixture's experts.

Megatron's own takes its statistics over a microbatch, so the layout would change its gradient. This one takes
them over each sequence, shared prefix included and padding left out.
"""

from dataclasses import dataclass
from typing import Any, Self

import torch
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.nn.collectives import RankGroup, reduce_from_group
from nemo_rl.policy.data_shard import LocalMicrobatch


@dataclass
class AuxLoss:
    """What one rank needs to compute one microbatch's auxiliary loss, and the value so far."""

    sequences: Tensor  # with `rows`: each token of each sequence that this rank routes
    rows: Tensor
    weights: Tensor  # [sequences]: the sum of its targets' weights, over its length squared
    groups: tuple[RankGroup, RankGroup]  # whose other ranks route the remaining tokens
    coefficient: float
    value: Tensor  # this rank's part of the loss so far, before the coefficient

    @classmethod
    def of(cls, local: LocalMicrobatch, sequence_group: RankGroup, coefficient: float, device: torch.device) -> Self:
        batch, (sequences, rows) = local.batch, local.layout.members
        if sequence_group is not None:
            width = local.layout.tokens.numel() // sequence_group.size()
            own = rows // width == sequence_group.rank()
            sequences, rows = sequences[own], rows[own] % width
        weights = torch.zeros(len(batch))
        if len(batch):
            weights.index_add_(0, batch.spread(torch.arange(len(batch))), batch.per_target["loss_weight"])
        sequences, rows, weights = (upload(t, device) for t in (sequences, rows, weights / batch.fed_lengths**2))
        groups = sequence_group, local.context_group
        return cls(sequences, rows, weights, groups, coefficient, torch.zeros((), device=device))

    def attach(self, weights: Tensor, logits: Tensor, is_chosen: Tensor, config: Any) -> Tensor:
        """Add a layer's loss, and make the backward of its routing weights that of the loss too.

        The three tensors are [rows, experts].
        """

        def by_sequence(values: Tensor) -> Tensor:
            return values.new_zeros(len(self.weights), values.shape[1]).index_add(0, self.sequences, values[self.rows])

        counts = by_sequence(is_chosen.float())
        for group in self.groups:
            counts = reduce_from_group(counts, group)
        loss = (counts * by_sequence(logits.float().softmax(-1))).sum(1) @ self.weights
        loss = loss * (config.num_moe_experts / (config.moe_router_topk * config.num_layers))
        self.value += loss.detach()
        return MoEAuxLossAutoScaler.apply(weights, self.coefficient * loss)
