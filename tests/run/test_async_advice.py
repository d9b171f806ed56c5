import re

import pytest

from nemo_rl.rollouts.config import AsyncConfig
from nemo_rl.run.diagnostics import AsyncAdvice


@pytest.mark.parametrize(
    ("seconds", "advice"),
    [
        ({"waiting_for_rollouts": 6, "waiting_for_oldest": 5}, "rollouts 60% of the time.*The slowest groups"),
        ({"waiting_for_rollouts": 6}, "give the generator more"),
        ({"refit": 5}, "in_flight_weight_updates=true"),
        ({"generator_idle": 7}, "idle 70%.*give the generator less"),
        ({}, "Neither side"),
    ],
)
def test_the_run_says_once_which_side_waits(seconds, advice):
    said, seconds = [], {"total_step_time": 10, "waiting_for_oldest": 0} | seconds
    advisor = AsyncAdvice(AsyncConfig(enabled=True), "grpo.async_grpo", said.append, first_step=1)
    for step in range(1, 20):
        advisor.add_step(step, {f"timing/train/{name}": value for name, value in seconds.items()}, step == 19)
    assert len(said) == 1 and re.search(advice, said[0])
