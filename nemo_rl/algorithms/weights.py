"""How per-target losses add up to the loss of an optimizer step."""

from typing import Literal

import torch

from nemo_rl.batch import Batch

# A number stands for the mean over episodes of each one's sum, divided by that constant length.
type Reduction = Literal["token_mean", "sequence_mean"] | int


def with_weights(batch: Batch, reduction: Reduction) -> Batch:
    """Add the `weight` column. `batch` is the whole optimizer step, before anything is skipped."""
    counts = torch.zeros(len(batch), dtype=torch.long).index_add(0, batch.episodes, batch.target_counts)  # by episode
    if reduction == "token_mean":
        divisors = counts.sum().expand(len(batch))
    else:
        divisors = (counts > 0).sum() * (counts if reduction == "sequence_mean" else torch.full_like(counts, reduction))
    return batch.with_targets(loss_weight=batch.spread(1 / divisors.clamp(min=1)[batch.episodes]))
