"""How per-target losses add up to the loss of an optimizer step."""

from typing import Literal

import torch

from nemo_rl.batch import Batch

type Reduction = Literal["token_mean", "sequence_mean"]


def with_weights(batch: Batch, reduction: Reduction) -> Batch:
    """Add the `weight` column. `batch` is the whole optimizer step, before anything is skipped."""
    counts = batch.target_counts
    if reduction == "token_mean":
        weights = torch.full((len(batch),), 1 / max(batch.num_targets, 1))
    else:
        weights = 1 / (counts * (counts > 0).sum()).clamp(min=1)
    return batch.with_targets(weight=batch.spread(weights))
