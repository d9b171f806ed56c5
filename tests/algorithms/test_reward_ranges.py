"""PPO's reward scaling, and the length penalty at a stated length."""

import math

import numpy as np
import pytest

from nemo_rl.algorithms.policy_gradient import with_length_rules
from nemo_rl.algorithms.ppo import PPOConfig, PPOJob, RewardScalingConfig, with_scaled_rewards
from nemo_rl.config.compose import compose
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Branch, Episode, Group
from nemo_rl.rollouts.scores import Score


def test_scaling_stretches_every_turn_and_shifts_only_the_last():
    scores = [Score(1.5, turn_rewards=[0.5, 1.0]), Score(9.0, turn_rewards=[0.5, 8.5]), Score(-3.0), Score(math.nan)]
    group = Group(None, 0, tuple(Episode(turn_lengths=(1, 1), score=score) for score in scores))
    scaling = RewardScalingConfig(enabled=True, source_max=2, target_min=-3, target_max=3)
    *scored, unscored = with_scaled_rewards(group, scaling).episodes
    assert [episode.token_rewards.tolist() for episode in scored] == [[1.5, 0], [1.5, 1.5], [0, -3]]
    assert math.isnan(unscored.reward)


def test_the_penalty_at_a_stated_length_ignores_the_limit_and_goes_on_growing():
    def episode(length):
        branch = Branch(np.zeros(length, np.int32), np.ones(length, bool), np.zeros(length), np.zeros(length))
        return Episode(branches=(branch,), max_new_tokens=14)

    config = PPOConfig(reward_shaping={"enabled": True, "max_response_length": 10, "overlong_buffer_penalty": 3})
    group = with_length_rules(Group(None, 0, tuple(map(episode, (3, 8, 9, 10, 14)))), config, max_new_tokens=20)
    assert [episode.length_penalty for episode in group.episodes] == [0, 0, 1.5, 3, 9]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("reward_scaling={target_min: -1}", "target_min would be ignored"),
        ("reward_scaling={enabled: true, source_max: 0}", "source_min must be below source_max"),
        ("reward_scaling={enabled: true, target_min: 2}", "target_min below target_max"),
        ("reward_shaping={enabled: true, max_response_length: 4, overlong_buffer_length: 5}", "the 4 tokens of ppo"),
    ],
)
def test_a_range_that_makes_no_sense_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        compose(PPOJob, [f"ppo.{override}"])
