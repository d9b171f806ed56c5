"""The auxiliary loss that balances the load of the experts. docs/reference/parallelism.md has its formula."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.nn.collectives import RankGroup, reduce_from_group
from nemo_rl.policy.data_shard import LocalMicrobatch


@dataclass
class AuxLoss:
    """One rank's part of the load-balancing loss of one microbatch.

    Megatron's loss takes its statistics over a microbatch, so the layout would change its gradient. This loss takes
    them over each sequence, with its shared prefix and without padding.
    """

    # The sequence and the row of each token that this rank routes. A shared row appears once for each sequence.
    sequences: Tensor
    rows: Tensor
    sequence_weights: Tensor  # [sequences]: the sum of its targets' loss weights, over its length squared
    groups: tuple[RankGroup, RankGroup]  # the groups whose other ranks route the remaining tokens
    coefficient: float
    value: Tensor  # the sum over the layers so far, before the coefficient

    @classmethod
    def of(cls, local: LocalMicrobatch, sequence_group: RankGroup, coefficient: float, device: torch.device) -> Self:
        """Prepare for a microbatch. `sequence_group` splits its rows further, under sequence parallelism."""
        batch = local.batch
        sequences, rows = local.layout.members
        if sequence_group is not None:
            rows_per_rank = local.layout.tokens.numel() // sequence_group.size()
            is_local = rows // rows_per_rank == sequence_group.rank()
            sequences = sequences[is_local]
            rows = rows[is_local] % rows_per_rank
        weight_sums = torch.zeros(len(batch))
        if len(batch):
            weight_sums.index_add_(0, batch.spread(torch.arange(len(batch))), batch.per_target["loss_weight"])
        return cls(
            sequences=upload(sequences, device),
            rows=upload(rows, device),
            sequence_weights=upload(weight_sums / batch.fed_lengths**2, device),
            groups=(sequence_group, local.context_group),
            coefficient=coefficient,
            value=torch.zeros((), device=device),
        )

    def attach(self, weights: Tensor, chosen: Tensor, probabilities: Tensor, num_layers: int) -> Tensor:
        """Add one layer's loss. Return the routing `weights`, whose backward now also runs the loss's backward.

        `weights` and `chosen` are [rows, choices], and `probabilities` is [rows, experts]. `num_layers` counts the
        model's layers with experts.
        """
        counts = self._sum_by_sequence(torch.zeros_like(probabilities).scatter_(1, chosen, 1))
        for group in self.groups:
            counts = reduce_from_group(counts, group)
        loss = (counts * self._sum_by_sequence(probabilities)).sum(1) @ self.sequence_weights
        loss = loss * (probabilities.shape[1] / (chosen.shape[1] * num_layers))
        self.value += loss.detach()
        return _WithLoss.apply(weights, self.coefficient * loss)

    def _sum_by_sequence(self, values: Tensor) -> Tensor:
        """From [rows, experts] to [sequences, experts]."""
        sums = values.new_zeros(len(self.sequence_weights), values.shape[1])
        return sums.index_add(0, self.sequences, values[self.rows])


class _WithLoss(torch.autograd.Function):
    """Returns `values`. A backward through them also starts from the scalar `loss`, on whichever pipeline stage."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, loss: Tensor) -> Tensor:
        return values.view_as(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones(())
