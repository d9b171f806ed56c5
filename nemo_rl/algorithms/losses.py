"""Losses: from target logprobs and the batch's columns to one value per target."""

from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.weights import Reduction
from nemo_rl.batch import Batch

# Far outside any useful ratio, and small enough that a gradient's square fits float32.
MAX_LOG_RATIO = 20.0
# A remaining probability is one minus a sum of float32 values, so below this it is mostly rounding.
MIN_REMAINDER = 1e-5
_LOG_OF_ZERO = -1e4  # finite, so that it can be subtracted from itself


@dataclass(frozen=True)
class ClippedLoss:
    """PPO's clipped objective and its variants, which docs/grpo.md writes out.

    Reads the column `advantage` and, where a setting needs it, `reference_logprobs`, `generation_logprobs` or
    `entropy`. Without a column `old_logprobs`, the weights are taken to be those from before the update.
    """

    config: LossConfig
    max_new_tokens: int = 1

    @property
    def needs_reference(self) -> bool:
        return self.config.reference_policy_kl_penalty > 0

    @property
    def needs_entropy(self) -> bool:
        return self.config.entropy_bonus > 0

    @property
    def reduction(self) -> Reduction:
        if self.config.normalize_by_max_length:
            return self.max_new_tokens
        return "token_mean" if self.config.token_level_loss else "sequence_mean"

    def __call__(self, logprobs: Tensor, batch: Batch) -> Tensor:
        columns, config = batch.per_target, self.config
        old, advantage = columns.get("old_logprobs", logprobs.detach()), columns["advantage"]
        log_ratio = logprobs - old
        if "episode_log_ratio" in columns:
            log_ratio = columns["episode_log_ratio"] + (logprobs - logprobs.detach())
        elif config.sequence_level_importance_ratios:
            log_ratio = batch.episode_means(log_ratio)
        ratio = _bounded(log_ratio).exp()
        clipped = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
        if config.use_cispo:
            gain = clipped.detach() * advantage * logprobs
        else:
            gain = torch.minimum(ratio * advantage, clipped * advantage)
        if config.ratio_clip_c:
            gain = torch.where(advantage < 0, torch.maximum(gain, config.ratio_clip_c * advantage), gain)
        if config.use_importance_sampling_correction:
            gain = gain * (columns["correction"] if "correction" in columns else self.correction(old, batch)[0])
        if self.needs_entropy:
            gain = gain + config.entropy_bonus * columns["entropy"]
        if self.needs_reference:
            penalty = kl(logprobs, columns["reference_logprobs"]).clamp(max=config.kl_output_clamp_value or torch.inf)
            gain = gain - config.reference_policy_kl_penalty * penalty
        return -gain

    def couples_sequences(self, batch: Batch) -> bool:
        """Whether the loss of one sequence depends on the logprobs of another, so that it needs `decoupled`."""
        masks_episodes = self.config.truncated_importance_sampling_type == "seq-mask-tis"
        return (self.config.sequence_level_importance_ratios or masks_episodes) and len(batch.episodes.unique()) < len(
            batch
        )

    def decoupled(self, batch: Batch, logprobs: Tensor) -> Batch:
        """Add columns with which an episode's sequences may be in any microbatches, for the same loss and gradient.

        `logprobs` are under the current weights. Each target then carries its episode's ratio, and its own gradient.
        """
        old, config = batch.per_target.get("old_logprobs", logprobs), self.config
        if config.sequence_level_importance_ratios:
            batch = batch.with_targets(episode_log_ratio=batch.episode_means(logprobs - old))
        if not config.use_importance_sampling_correction:
            return batch
        weights = self.correction(old, batch)[0]
        if config.sequence_level_importance_ratios and not config.use_cispo:
            weights = batch.episode_means(weights)  # through the shared ratio, each target's gradient gets those of all
        return batch.with_targets(correction=weights)

    def correction(self, old: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each target's importance weight, and whether the bounds have left it as it was."""
        config, log_ratio = self.config, _bounded(old - batch.per_target["generation_logprobs"])
        kind, weights = config.truncated_importance_sampling_type or "tis", log_ratio.exp()
        low = config.truncated_importance_sampling_ratio_min or 0.0
        high = config.truncated_importance_sampling_ratio or torch.inf
        judged = batch.episode_means(log_ratio).exp() if kind == "seq-mask-tis" else weights
        within = (judged >= low) & (judged <= high)
        return weights.clamp(low, high) if kind == "tis" else weights * within, within

    def has_gradient(self, batch: Batch) -> Tensor:
        """[sequences]: false where loss and gradient are exactly zero, whatever the model says."""
        if self.needs_reference or self.needs_entropy:
            return batch.target_counts > 0
        owners = batch.spread(torch.arange(len(batch)))
        return owners[batch.per_target["advantage"] != 0].bincount(minlength=len(batch)) > 0


@dataclass(frozen=True)
class Divergence:
    """KL between teacher and student over the teacher's likeliest tokens, and one more bucket for all other tokens.

    Reads the columns `teacher_logprobs` and `given_logprobs`. A token whose first is -inf belongs to that bucket.
    """

    forward_weight: float

    def __call__(self, _: Tensor, batch: Batch) -> Tensor:
        teacher, student = batch.per_target["teacher_logprobs"], batch.per_target["given_logprobs"]  # [targets, k]
        absent = teacher.isneginf()
        teacher, student = _with_remainder(teacher, absent), _with_remainder(student, absent)
        weights = self.forward_weight * teacher.exp() - (1 - self.forward_weight) * student.exp()
        return (weights * (teacher - student)).sum(-1)


def _with_remainder(logprobs: Tensor, absent: Tensor) -> Tensor:
    """From [targets, k] to [targets, k + 1], with the log of the probability that those k leave over."""
    logprobs = logprobs.masked_fill(absent, _LOG_OF_ZERO)
    remainder = -logprobs.logsumexp(-1, keepdim=True).expm1()
    return torch.cat([logprobs, remainder.clamp(min=MIN_REMAINDER).log()], -1)


def negative_log_likelihood(logprobs: Tensor, batch: Batch) -> Tensor:
    """Times the column `scale`, where the batch has one."""
    return -logprobs * batch.per_target.get("scale", 1)


def kl(logprobs: Tensor, other: Tensor) -> Tensor:
    """Per token, the non-negative estimate (k3) of KL(p ‖ other), for tokens drawn from p."""
    log_ratio = _bounded(other - logprobs)
    return log_ratio.expm1() - log_ratio


def multiplicative_error(logprobs: Tensor, other: Tensor) -> Tensor:
    """Per token, the factor by which two probabilities differ."""
    return _bounded(logprobs - other).abs().exp()


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
