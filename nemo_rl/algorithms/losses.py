"""The built-in losses, public as `nemo_rl.losses`.

Each is called as `loss(logprobs, batch)` and returns one value for each target, which is what
`Model.forward_backward` takes. `batch` holds whole sequences, but may be any part of a step's batch.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import softplus

from nemo_rl import Batch, UserError
from nemo_rl.algorithms.loss_config import LossConfig, ValueLossConfig

# Far outside any useful ratio, and small enough that a gradient's square fits float32.
MAX_LOG_RATIO = 20.0
# The probability outside the top k is one minus a sum of float32 values, so below this it is mostly rounding error.
MIN_REMAINDER = 1e-5
_LOG_OF_ZERO = -1e4  # finite, so that it can be subtracted from itself


def negative_log_likelihood(logprobs: Tensor, batch: Batch) -> Tensor:
    """The loss of SFT: `-logprobs`, multiplied by the per-target column `scale` if the batch has one."""
    return -logprobs * batch.per_target.get("scale", 1)


@dataclass(frozen=True)
class ClippedLoss:
    """The policy's loss in GRPO and PPO: the clipped objective and its variants.

    :doc:`/reference/grpo` has the formulas. It reads the per-target column `advantage`. Depending on the config, it
    also reads `reference_logprobs`, `generation_logprobs` or `entropy`. If the batch has no column `old_logprobs`, the
    current weights count as the old ones. With `use_kl_in_reward` it has no KL term, which is then the caller's to
    subtract from the rewards.

    Args:
        config: The `loss_fn` section of a GRPO job, which selects the variant.
        max_new_tokens: The constant length that `loss_fn.normalize_by_max_length` divides by.
        function: A loss that replaces the clipped term. The other terms still apply.
    """

    config: LossConfig = LossConfig()  # noqa: RUF009 (a section is frozen)
    max_new_tokens: int = 1
    function: Callable[[Tensor, Batch], Tensor] | None = None

    def __call__(self, logprobs: Tensor, batch: Batch) -> Tensor:
        config = self.config
        if "old_logprobs" not in batch.per_target:
            batch = batch.with_targets(old_logprobs=logprobs.detach())
        losses = self._users_term(logprobs, batch) if self.function else self._clipped_term(logprobs, batch)
        if config.use_importance_sampling_correction:
            weights, _ = self.importance_weights(batch.per_target["old_logprobs"], batch)
            losses = losses * weights
        if self.needs_entropy:
            losses = losses - config.entropy_bonus * batch.per_target["entropy"]
        if self.needs_reference:
            penalty = kl(logprobs, batch.per_target["reference_logprobs"])
            penalty = penalty.clamp(max=config.kl_output_clamp_value or torch.inf)
            losses = losses + config.reference_policy_kl_penalty * penalty
        return losses

    @property
    def needs_reference(self) -> bool:
        """Whether the loss has a KL term."""
        return self.config.reference_policy_kl_penalty > 0 and not self.config.use_kl_in_reward

    @property
    def needs_entropy(self) -> bool:
        return self.config.entropy_bonus > 0

    @property
    def needs_whole_episodes(self) -> bool:
        """Whether a target's loss depends on the other sequences of its episode."""
        masks_episodes = self.config.truncated_importance_sampling_type == "seq-mask-tis"
        return self.config.sequence_level_importance_ratios or masks_episodes

    def loss_weights(self, batch: Batch) -> Tensor:
        """[targets]: the reduction that the config asks for, over the batch of one optimizer step."""
        if self.config.normalize_by_max_length:
            return batch.loss_weights("sequence_sum") / self.max_new_tokens
        return batch.loss_weights("token_mean" if self.config.token_level_loss else "sequence_mean")

    def sequences_with_gradient(self, batch: Batch) -> list[int]:
        """The indices of the sequences worth computing. The others have a loss and a gradient of exactly zero."""
        if self.needs_reference or self.needs_entropy or self.function:
            counts = batch.target_counts
        else:
            counts = batch.sequence_sums((batch.per_target["advantage"] != 0).long())
        if self.needs_whole_episodes:  # a sequence without an advantage still counts in its episode's ratio
            counts = torch.zeros_like(counts).index_add(0, batch.episodes, counts)[batch.episodes] * batch.target_counts
        return counts.nonzero()[:, 0].tolist()

    def importance_weights(self, old_logprobs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        """The weights that correct for the engine's logprobs differing from the trainer's.

        Returns each target's weight, and whether that weight was within the config's bounds.
        """
        kind = self.config.truncated_importance_sampling_type or "tis"
        low = self.config.truncated_importance_sampling_ratio_min or 0.0
        high = self.config.truncated_importance_sampling_ratio or torch.inf
        log_ratio = _bounded(old_logprobs - batch.per_target["generation_logprobs"])
        weights = log_ratio.exp()
        compared = batch.episode_means(log_ratio).exp() if kind == "seq-mask-tis" else weights
        is_within = (compared >= low) & (compared <= high)
        return weights.clamp(low, high) if kind == "tis" else weights * is_within, is_within

    def metrics(self, minibatches: list[Batch], num_targets: int | None = None) -> dict[str, float]:
        """Means over the targets of a step.

        Args:
            minibatches: Each has the outputs of its training pass as further columns.
            num_targets: The step's number of targets, if some were skipped. Those count as not clipped.
        """

        def column(name: str) -> Tensor:
            return torch.cat([minibatch.per_target[name] for minibatch in minibatches])

        metrics = {"train/kl_penalty": 0.0} if self.function else {"train/kl_penalty": 0.0, "train/clip_fraction": 0.0}
        if not len(column("logprobs")):
            return metrics
        if all("reference_logprobs" in minibatch.per_target for minibatch in minibatches):
            metrics["train/kl_penalty"] = kl(column("logprobs"), column("reference_logprobs")).mean().item()
        if not self.function:
            clipped = sum(int(self._is_clipped(part).sum()) for part in minibatches)
            metrics["train/clip_fraction"] = clipped / (num_targets or len(column("logprobs")))
        if all("entropy" in minibatch.per_target for minibatch in minibatches):
            metrics["train/entropy"] = column("entropy").mean().item()
        if self.config.truncated_importance_sampling_ratio:
            is_within = [self.importance_weights(part.per_target["old_logprobs"], part)[1] for part in minibatches]
            metrics["train/is_oob_ratio"] = (~torch.cat(is_within)).float().mean().item()
        old_logprobs, generation_logprobs = column("old_logprobs"), column("generation_logprobs")
        metrics["train/token_mult_prob_error"] = multiplicative_error(old_logprobs, generation_logprobs).mean().item()
        metrics["train/gen_kl_error"] = kl(generation_logprobs, old_logprobs).mean().item()
        return metrics

    def _clipped_term(self, logprobs: Tensor, batch: Batch) -> Tensor:
        config = self.config
        advantage = batch.per_target["advantage"]
        ratio = self._ratio(logprobs, batch)
        clipped_ratio = ratio.clamp(1 - config.ratio_clip_min, 1 + config.ratio_clip_max)
        if config.use_cispo:
            gain = clipped_ratio.detach() * advantage * logprobs
        else:
            gain = torch.minimum(ratio * advantage, clipped_ratio * advantage)
        if config.ratio_clip_c:  # the dual clip
            gain = torch.where(advantage < 0, torch.maximum(gain, config.ratio_clip_c * advantage), gain)
        return -gain

    def _ratio(self, logprobs: Tensor, batch: Batch) -> Tensor:
        log_ratio = logprobs - batch.per_target["old_logprobs"]
        if self.config.sequence_level_importance_ratios:  # GSPO
            log_ratio = batch.episode_means(log_ratio)
        return _bounded(log_ratio).exp()

    def _is_clipped(self, batch: Batch) -> Tensor:
        """[targets]: whether a bound on the ratio has changed the target's gradient."""
        config = self.config
        advantage = batch.per_target["advantage"]
        ratio = self._ratio(batch.per_target["logprobs"], batch)
        is_low = ratio < 1 - config.ratio_clip_min
        is_high = ratio > 1 + config.ratio_clip_max
        if config.use_cispo:  # it bounds the ratio on both sides, whatever the advantage's sign
            return (is_low | is_high) & (advantage != 0)
        is_past_dual_clip = ratio > (config.ratio_clip_c or torch.inf)
        return (is_high & (advantage > 0)) | ((is_low | is_past_dual_clip) & (advantage < 0))

    def _users_term(self, logprobs: Tensor, batch: Batch) -> Tensor:
        assert self.function is not None
        losses = self.function(logprobs, batch)
        if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:  # the other terms would broadcast it
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else repr(losses)[:80]
            raise UserError(
                f"loss_fn.function must return a tensor with one value for each target, of shape "
                f"{tuple(logprobs.shape)} here, but returned {found}. Do not take a sum or a mean."
            )
        return losses


@dataclass(frozen=True)
class ValueLoss:
    """The critic's loss in PPO: half the larger of the clipped and the unclipped squared error, times a scale.

    It reads the per-target columns `returns` and `old_values`. :doc:`/reference/ppo` has the formula.

    Args:
        config: The `value_loss_fn` section of a PPO job, or `nemo_rl.losses.ValueLossConfig(scale=..., cliprange=...)`.
    """

    config: ValueLossConfig = ValueLossConfig()  # noqa: RUF009 (a section is frozen)

    def __call__(self, values: Tensor, batch: Batch) -> Tensor:
        unclipped, clipped = self._squared_errors(values, batch)
        return self.config.scale * torch.where(clipped > unclipped, clipped, unclipped) / 2

    def is_clipped(self, values: Tensor, batch: Batch) -> Tensor:
        """[targets]: whether the clip has taken the target's gradient away."""
        unclipped, clipped = self._squared_errors(values, batch)
        return clipped > unclipped

    def _squared_errors(self, values: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        returns, old_values = batch.per_target["returns"], batch.per_target["old_values"]
        cliprange = self.config.cliprange or torch.inf
        clipped_values = values.clamp(old_values - cliprange, old_values + cliprange)
        return (values - returns) ** 2, (clipped_values - returns) ** 2


@dataclass(frozen=True)
class PairLoss:
    """The losses for preference pairs: DPO, IPO and Bradley-Terry. :doc:`/reference/dpo` has the formulas.

    A pair is one episode of two sequences, so train with `whole_episodes=True` and `reduction="sequence_sum"`. The
    per-sequence column `sign` is 1 for the chosen sequence and -1 for the rejected one. The optional per-sequence
    column `reference` holds the sum of the reference model's logprobs. With the default arguments and a reward model's
    scores in place of logprobs, this is the Bradley-Terry loss.

    Args:
        beta: Scales the margin between the chosen and the rejected sequence.
        is_ipo: Whether to use IPO's squared loss instead of the sigmoid loss.
        averages: Whether a sequence's reward is the mean over its targets instead of the sum.
        preference_weight: The weight of the preference loss.
        sft_weight: The weight of an SFT loss on the chosen sequence.
        sft_averages: Whether the SFT loss is the mean over the sequence's targets instead of the sum.
    """

    beta: float = 1.0
    is_ipo: bool = False
    averages: bool = False
    preference_weight: float = 1.0
    sft_weight: float = 0.0
    sft_averages: bool = False

    def __call__(self, values: Tensor, batch: Batch) -> Tensor:
        """Each sequence takes half of its pair's preference loss, and shares its loss equally among its targets."""
        terms = self._terms(values, batch)
        by_sequence = self.preference_weight * terms["preference"] / 2 + self.sft_weight * terms["sft"]
        return batch.spread(by_sequence / batch.sequence_sums(torch.ones_like(values))).float()

    def metrics(self, values: Tensor, batch: Batch) -> dict[str, float]:
        """Means over the pairs of a batch."""
        terms = self._terms(values, batch)
        is_chosen = batch.per_sequence["sign"] > 0
        preference_loss = terms["preference"][is_chosen].mean().item()
        sft_loss = terms["sft"][is_chosen].mean().item()
        metrics = {"loss": self.preference_weight * preference_loss + self.sft_weight * sft_loss}
        if "reference" in batch.per_sequence:
            metrics |= {"preference_loss": preference_loss, "sft_loss": sft_loss}
        return metrics | {
            "accuracy": (terms["margin"][is_chosen] > 0).double().mean().item(),
            "rewards_chosen_mean": terms["reward"][is_chosen].mean().item(),
            "rewards_rejected_mean": terms["reward"][~is_chosen].mean().item(),
        }

    def _terms(self, values: Tensor, batch: Batch) -> dict[str, Tensor]:
        """Return the loss's terms, each [sequences]. A pair's two sequences share `margin` and `preference`."""
        sums = batch.sequence_sums(values.double())  # in float64, as a reward is the small difference of two long sums
        lengths = batch.sequence_sums(torch.ones_like(values))
        sign = batch.per_sequence["sign"]
        rewards = sums - batch.per_sequence.get("reference", 0)
        if self.averages:
            rewards = rewards / lengths
        pair_of_sequence = batch.episodes.to(values.device, non_blocking=True)
        margin = torch.zeros_like(rewards).index_add(0, pair_of_sequence, sign * rewards)[pair_of_sequence]
        preference = (margin - 1 / (2 * self.beta)) ** 2 if self.is_ipo else softplus(-self.beta * margin)
        sft = -sums * (sign > 0) / (lengths if self.sft_averages else 1)
        return {"reward": rewards, "margin": margin, "preference": preference, "sft": sft}


@dataclass(frozen=True)
class Divergence:
    """The loss of distillation: the KL divergence between a teacher and a student.

    The divergence is taken over the teacher's top k tokens, plus one bucket for all other tokens. It reads the
    per-target columns `teacher_logprobs` and `given_logprobs`, the student's logprobs for the same tokens. Both have
    the shape [targets, k]. A token for which the teacher's logprob is -inf counts in the bucket.

    Args:
        forward_weight: The weight of the forward KL. The reverse KL has the weight `1 - forward_weight`.
    """

    forward_weight: float

    def __call__(self, logprobs: Tensor, batch: Batch) -> Tensor:
        is_absent = batch.per_target["teacher_logprobs"].isneginf()
        teacher = _with_remainder(batch.per_target["teacher_logprobs"], is_absent)
        student = _with_remainder(batch.per_target["given_logprobs"], is_absent)
        weights = self.forward_weight * teacher.exp() - (1 - self.forward_weight) * student.exp()
        return (weights * (teacher - student)).sum(-1)


def kl(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Return the non-negative k3 estimate of KL(p ‖ q) for each token that was drawn from p.

    Args:
        logprobs: The tokens' logprobs under p.
        other_logprobs: The same tokens' logprobs under q.
    """
    log_ratio = _bounded(other_logprobs - logprobs)
    return log_ratio.expm1() - log_ratio


def multiplicative_error(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    """Return the factor, 1 or more, by which each token's two probabilities differ."""
    return _bounded(logprobs - other_logprobs).abs().exp()


def _with_remainder(logprobs: Tensor, is_absent: Tensor) -> Tensor:
    """[targets, k] -> [targets, k + 1]: append the log of the total probability of all other tokens."""
    logprobs = logprobs.masked_fill(is_absent, _LOG_OF_ZERO)
    remainder = -logprobs.logsumexp(-1, keepdim=True).expm1()
    return torch.cat([logprobs, remainder.clamp(min=MIN_REMAINDER).log()], -1)


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
