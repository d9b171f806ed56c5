import math

import numpy as np
import pytest
import torch

from nemo_rl.envs.reward_values import RewardValue, UnusableReward, read_reward


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (True, RewardValue(1)),
        (torch.tensor([0.5]), RewardValue(0.5)),
        ((1, np.float32(2)), RewardValue(3, (1, 2))),
        (np.array([1, 2]), RewardValue(3, (1, 2))),
        (torch.tensor([1.0, 2.0], requires_grad=True), RewardValue(3, (1, 2))),
        ([torch.tensor(1), {"reward": 2, "a": 4}], RewardValue(3, (1, 2), {"a": 4})),
        ({"reward": np.ones(2), "a": 1, "b": None, "c": math.nan}, RewardValue(2, (1, 1), {"a": 1})),
    ],
)
def test_every_form_of_a_reward_is_read(result, expected):
    assert read_reward(result) == expected


def test_the_order_of_the_turns_does_not_change_their_sum():
    assert read_reward([0.1, 0.2, 0.3]).total == read_reward([0.3, 0.2, 0.1]).total


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("1", "returned '1', and not a finite number"),
        ([0, None], "returned None for turn 2"),
        ([math.inf, -math.inf], "returned inf for turn 1"),
        (np.ones((2, 2)), r"returned \[1.0, 1.0\] for turn 1"),
        ([1e30, 1e30], "as the sum of the turns, which is beyond"),
        ([10**400], "no usable number for turn 1"),
        ({"score": 1}, "without the key 'reward'"),
        ([{"reward": 1, "note": "1"}], "returned '1' as 'note' for turn 1"),
    ],
)
def test_an_unusable_reward_is_named(result, cause):
    with pytest.raises(UnusableReward, match=cause):
        read_reward(result)
