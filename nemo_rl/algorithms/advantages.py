"""From the rewards of GRPO's groups to each episode's advantage."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.objectives.advantages import group_advantages, overlong_penalty
from nemo_rl.rollouts.episode import Group
from nemo_rl.rollouts.summary import episodes_of


def with_advantages(groups: Sequence[Group], config: GRPOConfig, max_new_tokens: int) -> list[Group]:
    """An episode that is filtered out gets none, but counts in its group."""
    episodes = episodes_of(groups)
    ids = torch.tensor([number for number, group in enumerate(groups) for _ in group.episodes])
    penalties = torch.zeros(len(episodes))
    if (shaping := config.reward_shaping).enabled:
        lengths, limits = torch.tensor([(len(own.sampled_tokens), own.max_new_tokens) for own in episodes]).T
        penalties = shaping.overlong_buffer_penalty * overlong_penalty(lengths, limits, shaping.buffer(max_new_tokens))
    rewards = torch.tensor([episode.score.reward for episode in episodes]) - penalties
    advantages = group_advantages(rewards, ids, config.normalize_rewards, config.use_leave_one_out_baseline)
    updated = (
        replace(own, length_penalty=penalty, advantage=None if config.overlong_filtering and own.truncated else value)
        for own, penalty, value in zip(episodes, penalties.tolist(), advantages.tolist(), strict=True)
    )
    return [replace(group, episodes=tuple(next(updated) for _ in group.episodes)) for group in groups]
