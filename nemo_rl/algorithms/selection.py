"""From scored groups to the batch that is trained on."""

from collections.abc import Sequence

import torch

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.algorithms.rollouts import Rollout
from nemo_rl.batch import Batch
from nemo_rl.objectives.advantages import group_advantages, overlong_penalty

type Group = list[Rollout]


def has_signal(group: Group) -> bool:
    """Whether its rewards differ, before any shaping."""
    return len({rollout.score.reward for rollout in group if not rollout.score.failure}) > 1


def most_useful(groups: Sequence[Group], count: int) -> list[Group]:
    """The first `count` groups that have a signal. Others fill what is missing, so that a step keeps its size."""
    return sorted(groups, key=lambda group: not has_signal(group))[:count]


def training_batch(groups: Sequence[Group], config: GRPOConfig, max_new_tokens: int) -> Batch:
    """With the column `advantage`. A completion that is filtered out has no targets, but counts in its group."""
    rollouts = [rollout for group in groups for rollout in group]
    completions = [rollout.completion for rollout in rollouts]
    ids = torch.tensor([number for number, group in enumerate(groups) for _ in group])
    rewards = torch.tensor([rollout.score.reward for rollout in rollouts])
    if (shaping := config.reward_shaping).enabled:
        lengths, limits = torch.tensor([(len(r.completion.tokens), r.max_new_tokens) for r in rollouts]).T
        rewards -= shaping.overlong_buffer_penalty * overlong_penalty(lengths, limits, shaping.buffer(max_new_tokens))
    advantages = group_advantages(rewards, ids, config.normalize_rewards, config.use_leave_one_out_baseline)

    kept = [not (config.overlong_filtering and completion.truncated) for completion in completions]
    batch = Batch.from_sequences(
        [r.problem.tokens + r.completion.tokens for r in rollouts],
        [[False] * len(r.problem.tokens) + [k] * len(r.completion.tokens) for r, k in zip(rollouts, kept, strict=True)],
    )
    logprobs = [p for completion, keep in zip(completions, kept, strict=True) if keep for p in completion.logprobs]
    versions = torch.tensor([completion.policy_version for completion in completions])
    batch = batch.with_sequences(group=ids, reward=rewards, policy_version=versions)
    return batch.with_targets(generation_logprobs=torch.tensor(logprobs), advantage=batch.spread(advantages))
