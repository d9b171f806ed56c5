"""Losses: from target logprobs and the batch's columns to one value per target."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.batch import Batch
from nemo_rl.objectives.config import LossConfig

# The batch holds whole sequences, but any subset of a step's.
type Loss = Callable[[Tensor, Batch], Tensor]

# Far outside any useful ratio, and small enough that a gradient's square fits float32.
MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class ClippedLoss:
    """PPO's clipped objective, plus a KL term if it has a weight.

    Reads the column `advantage`, and `reference_logprobs` for the KL term. Without a column
    `old_logprobs`, the policy is taken to be the one that sampled.
    """

    config: LossConfig

    @property
    def needs_reference(self) -> bool:
        return self.config.reference_policy_kl_penalty > 0

    def __call__(self, logprobs: Tensor, batch: Batch) -> Tensor:
        columns, config = batch.per_target, self.config
        ratio = _bounded(logprobs - columns.get("old_logprobs", logprobs.detach())).exp()
        clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
        values = -torch.minimum(ratio * columns["advantage"], clipped * columns["advantage"])
        if self.needs_reference:
            values = values + config.reference_policy_kl_penalty * kl(logprobs, columns["reference_logprobs"])
        return values

    def has_gradient(self, batch: Batch) -> Tensor:
        """[sequences]: false where loss and gradient are exactly zero, whatever the model says."""
        if self.needs_reference:
            return batch.target_counts > 0
        owners = batch.spread(torch.arange(len(batch)))
        return owners[batch.per_target["advantage"] != 0].bincount(minlength=len(batch)) > 0


def negative_log_likelihood(logprobs: Tensor, batch: Batch) -> Tensor:
    return -logprobs


def kl(logprobs: Tensor, other: Tensor) -> Tensor:
    """Per token, the non-negative estimate (k3) of KL(p ‖ other), for tokens drawn from p."""
    log_ratio = _bounded(other - logprobs)
    return log_ratio.expm1() - log_ratio


def multiplicative_error(logprobs: Tensor, other: Tensor) -> Tensor:
    """Per token, the factor by which two probabilities differ."""
    return _bounded(logprobs - other).abs().exp()


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
