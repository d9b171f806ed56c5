import math
import statistics

import pytest
import torch

from nemo_rl.algorithms.advantages import group_advantages

every_setting = pytest.mark.parametrize(
    "settings", [{"normalize": a, "leave_one_out": b} for a in (True, False) for b in (True, False)]
)


def advantages(rewards, groups=None, **settings):
    return group_advantages(torch.tensor(rewards), torch.tensor(groups or [0] * len(rewards)), **settings).tolist()


@every_setting
def test_advantages_follow_their_definition(settings):
    rewards, groups = [1.0, 5.0, 0.0, 2.0, 0.5, 2.5, 1.0], [7, 3, 7, 3, 7, 3, 7]
    for index, actual in enumerate(advantages(rewards, groups, **settings)):
        members = [other for other in range(7) if groups[other] == groups[index]]
        baseline = statistics.mean(rewards[m] for m in members if m != index or not settings["leave_one_out"])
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
    for index, actual in enumerate(advantages(rewards, leave_one_out=True, others_deviation=True)):
        others = rewards[:index] + rewards[index + 1 :]
        deviation = statistics.stdev(others) if len(set(others)) > 1 else 1
        assert actual == pytest.approx((rewards[index] - statistics.mean(others)) / deviation, rel=1e-5)
