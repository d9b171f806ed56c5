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
from nemo_rl.nn.collectives import RankGroup, sum_forward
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
            weights.index_add_(0, batch.spread(torch.arange(len(batch))), batch.per_target["weight"])
        sequences, rows, weights = (upload(t, device) for t in (sequences, rows, weights / batch.fed_lengths**2))
        groups = sequence_group, local.context_group
        return cls(sequences, rows, weights, groups, coefficient, torch.zeros((), device=device))


def add_aux_loss(router: Any, args: tuple[Any, ...], kwargs: dict[str, Any], output: tuple[Tensor, Tensor]) -> Any:
    """The router's forward hook, which adds its layer's loss. Under recomputation only the second forward counts."""
    aux_loss = kwargs["packed_seq_params"].aux_loss
    if aux_loss is None or not torch.is_grad_enabled():
        return output
    scores = router.gating(args[0]).flatten(0, -2).float().softmax(-1)  # [rows, experts]
    chosen = torch.zeros_like(scores).scatter_(1, scores.topk(router.topk).indices, 1)

    def by_sequence(values: Tensor) -> Tensor:
        return values.new_zeros(len(aux_loss.weights), values.shape[1]).index_add(
            0, aux_loss.sequences, values[aux_loss.rows]
        )

    counts = by_sequence(chosen)
    for group in aux_loss.groups:
        counts = sum_forward(counts, group)
    loss = (counts * by_sequence(scores)).sum(1) @ aux_loss.weights
    loss = loss * (scores.shape[1] / (router.topk * router.config.num_layers))
    aux_loss.value += loss.detach()
    return MoEAuxLossAutoScaler.apply(output[0], aux_loss.coefficient * loss), output[1]
