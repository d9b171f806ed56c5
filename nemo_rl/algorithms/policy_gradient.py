"""The parts of a step that GRPO and PPO share: preparing the rewards, and updating the policy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import nemo_rl
from nemo_rl.algorithms.loss_config import LossConfig
from nemo_rl.algorithms.policy_gradient_config import PolicyGradientConfig

if TYPE_CHECKING:
    from torch import Tensor


def update(
    policy: nemo_rl.Model,
    batch: nemo_rl.Batch,
    loss: nemo_rl.losses.ClippedLoss,
    sampling: nemo_rl.Sampling,
    epochs: int = 1,
) -> dict[str, float]:
    """Take one optimizer step for each `policy.train_global_batch_size` episodes, `epochs` times over the batch.

    Returns the step's metrics.
    """
    minibatches = []
    for index, minibatch in enumerate(batch.minibatches(policy.config.train_global_batch_size)):
        # The loss weights are set first, so that leaving sequences out does not scale the gradient of the rest.
        minibatch = minibatch.with_targets(weight=loss.loss_weights(minibatch))
        if not policy.config.has_auxiliary_loss:  # an auxiliary loss gives every sequence a gradient
            minibatch = minibatch.select(loss.sequences_with_gradient(minibatch))
        # Old logprobs come from the policy before this update. The first minibatch gets them from its training pass.
        if index > 0 and "old_logprobs" not in minibatch.per_target:
            old = policy.forward(minibatch, sampling=sampling)
            minibatch = minibatch.with_targets(old_logprobs=old["logprobs"])
        if loss.needs_reference:
            reference = policy.forward(minibatch, sampling=sampling, reference=True)
            minibatch = minibatch.with_targets(reference_logprobs=reference["logprobs"])
        minibatches.append(minibatch)

    trained = []
    for _ in range(epochs):
        for index, minibatch in enumerate(minibatches):
            result = policy.forward_backward(
                minibatch,
                loss,
                reduction=minibatch.per_target["weight"],
                outputs=["entropy"],
                sampling=sampling,
                whole_episodes=loss.needs_whole_episodes,
            )
            policy.optim_step()
            if "old_logprobs" not in minibatch.per_target:
                minibatches[index] = minibatch.with_targets(old_logprobs=result.outputs["logprobs"])
            trained.append(minibatches[index].with_targets(**result.outputs))

    # The run counts the tokens that were passed to the policy. These two metrics also count the skipped sequences.
    sizes = {"train/global_valid_toks": batch.num_targets, "packing/real_tokens": epochs * len(batch.tokens)}
    return loss.metrics(trained, epochs * batch.num_targets) | sizes


def with_length_rules(group: nemo_rl.Group, config: PolicyGradientConfig, max_new_tokens: int) -> nemo_rl.Group:
    """Apply DAPO's two rules for long episodes, where the config asks for them.

    Reward shaping gives a penalty that grows over the last tokens before an episode's limit. Overlong filtering masks
    an episode that was cut off, though its reward still counts in its group.
    """
    shaping = config.reward_shaping
    episodes = []
    for episode in group.episodes:
        if shaping.enabled:
            buffer = shaping.buffer_length(max_new_tokens)
            limit = shaping.max_response_length or episode.max_new_tokens
            share = max(len(episode.sampled_tokens) - (limit - buffer), 0) / buffer
            episode = replace(episode, length_penalty=shaping.overlong_buffer_penalty * share)
        if config.overlong_filtering and episode.truncated:
            episode = replace(episode, is_masked=True)
        episodes.append(episode)
    return replace(group, episodes=tuple(episodes))


def compared_across_prompts(groups: Sequence[nemo_rl.Group]) -> list[nemo_rl.Group]:
    """Prepare a step's groups for an estimator that has no group baseline.

    A failed or unfinished episode already scores no higher than the worst of its group, but the group may have no
    other episode. So it is lowered to the worst of its data set in this step, or of the whole step if no episode of
    that set has ended normally. An episode without a reward is masked.
    """
    all_episodes = [episode for group in groups for episode in group.episodes]
    floored_by_set = {}
    for name in {group.problem.dataset for group in groups}:
        episodes = [episode for group in groups if group.problem.dataset == name for episode in group.episodes]
        if not any(map(_has_ended_normally, episodes)):
            episodes += filter(_has_ended_normally, all_episodes)
        floored_by_set[name] = iter(nemo_rl.with_floors(episodes))
    prepared = []
    for group in groups:
        episodes = []
        for _ in group.episodes:
            episode = next(floored_by_set[group.problem.dataset])
            episodes.append(replace(episode, is_masked=episode.is_masked or math.isnan(episode.reward)))
        prepared.append(replace(group, episodes=tuple(episodes)))
    return prepared


def _has_ended_normally(episode: nemo_rl.Episode) -> bool:
    return not (episode.score.failures or episode.is_unfinished or math.isnan(episode.reward))


def kl_penalties(
    policy: nemo_rl.Model, batch: nemo_rl.Batch, config: LossConfig, sampling: nemo_rl.Sampling
) -> tuple[Tensor, nemo_rl.Batch]:
    """Return what `loss_fn.use_kl_in_reward` takes from each target's reward.

    Also returns the batch with the logprobs that were computed for that, so that `update` need not compute them again.
    """
    old = policy.forward(batch, sampling=sampling)["logprobs"]
    reference = policy.forward(batch, sampling=sampling, reference=True)["logprobs"]
    limit = config.kl_output_clamp_value or nemo_rl.losses.MAX_LOG_RATIO
    penalties = config.reference_policy_kl_penalty * (old - reference).clamp(-nemo_rl.losses.MAX_LOG_RATIO, limit)
    return penalties, batch.with_targets(old_logprobs=old, reference_logprobs=reference)
