import math
import statistics

import pytest
import torch

from nemo_rl.algorithms.advantages import GroupRelative, with_advantages
from nemo_rl.errors import UserError
from nemo_rl.rollouts.episode import Group, to_batch
from tests.support.episodes import episode

every_setting = pytest.mark.parametrize(
    "settings", [{"normalize": a, "leave_one_out_mean": b} for a in (True, False) for b in (True, False)]
)


def group_of(rewards):
    """Episode n has sampled n + 1 tokens."""
    turns = [[([1], [2] * (n + 1), [0] * (n + 1))] for n in range(len(rewards))]
    return Group(None, 0, tuple(map(episode, turns, rewards)))


def advantages(rewards, **settings):
    return [scored.advantage for scored in with_advantages(group_of(rewards), GroupRelative(**settings)).episodes]


@every_setting
def test_advantages_follow_their_definition(settings):
    rewards = [1.0, 5.0, 0.0, 2.0, 0.5, 2.5, 1.0]
    members = range(len(rewards))
    for index, actual in enumerate(advantages(rewards, **settings)):
        baseline = statistics.mean(rewards[m] for m in members if m != index or not settings["leave_one_out_mean"])
        deviation = statistics.stdev(rewards[m] for m in members) if settings["normalize"] else 1
        assert actual == pytest.approx((rewards[index] - baseline) / deviation, rel=1e-5)


@every_setting
def test_degenerate_groups_get_no_advantage(settings):
    assert advantages([0.7] * 8, **settings) == [0] * 8
    assert all(0 < abs(value) < 10 for value in advantages([0.3] * 7 + [0.9], **settings))
    assert advantages([0.4], **settings) == [0]


@every_setting
def test_a_failure_is_not_a_reward_of_zero(settings):
    assert advantages([1, 1, math.nan, 1], **settings) == [0] * 4
    assert advantages([math.nan] * 2, **settings) == [0] * 2
    assert advantages([1, math.nan, 0], **settings)[::2] == advantages([1.0, 0.0], **settings)


@pytest.mark.parametrize("rewards", [[1.0, 5.0, 0.0, 2.0], [0.3] * 7 + [0.9], [1.0, 0.0], [0.7] * 3])
def test_the_deviation_may_be_that_of_the_others(rewards):
    for index, actual in enumerate(advantages(rewards, leave_one_out_mean=True, leave_one_out_std=True)):
        others = rewards[:index] + rewards[index + 1 :]
        deviation = statistics.stdev(others) if len(set(others)) > 1 else 1
        assert actual == pytest.approx((rewards[index] - statistics.mean(others)) / deviation, rel=1e-5)


def test_an_estimator_may_give_each_token_its_own_advantage_and_sees_only_scored_episodes():
    def by_position(rewards, episodes):
        assert rewards.tolist() == [1, 3]
        return [5, rewards[1] * torch.arange(len(episodes[1].sampled_tokens))]

    group = with_advantages(group_of([1.0, math.nan, 3.0]), by_position)
    assert to_batch(group.episodes).per_target["advantage"].tolist() == [5, 0, 0, 0, 3, 6]


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        (None, "for each of the group's 2 episodes"),
        (torch.tensor(1.0), "for each of the group's 2 episodes"),
        ([1.0], "for each of the group's 2 episodes"),
        (["a", "b"], "for each of the group's 2 episodes"),
        ([1.0, torch.ones(3)], "each of its 2 sampled tokens"),
        ([1.0, math.nan], "not finite for episode 1"),
    ],
)
def test_a_wrong_result_of_an_estimator_is_refused(returned, message):
    with pytest.raises(UserError, match=message):
        with_advantages(group_of([0.0, 1.0]), lambda rewards, episodes: returned)
