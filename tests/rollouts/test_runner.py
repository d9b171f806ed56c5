import threading
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

from nemo_rl.algorithms.grpo import GRPOConfig
from nemo_rl.data.problems import Problem
from nemo_rl.data.rows import Row
from nemo_rl.envs.config import EnvConfig
from nemo_rl.envs.rewards.pool import Rewards
from nemo_rl.envs.single_turn import SingleTurn
from nemo_rl.errors import UserError
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rollouts import summary
from nemo_rl.rollouts.metrics import training_metrics
from nemo_rl.rollouts.runner import Runner
from nemo_rl.runtime.local import LocalGroup
from tests.support import grpo, tiny
from tests.support.engines import engine_for
from tests.support.scripted import requests


@pytest.fixture(scope="module")
def parts(model_folder):
    with (
        closing(Rewards(EnvConfig(reward="tests.support.rewards:given"), ["rewards"])) as rewards,
        closing(Sampler(LocalGroup(engine_for(model_folder(), batch_size=1)))) as sampler,
    ):
        yield rewards, sampler


def one_task(environment, rewards):
    return SimpleNamespace(
        environment_of=lambda _: environment, rewards_of=lambda _: rewards, wait_for_any=rewards.wait_for_any
    )


def collect(parts, *groups, **settings):
    (rewards, sampler), environment = parts, SingleTurn(tiny.tokenizer(), 40, 100, frozenset({tiny.EOS}))
    problems = [Problem("q", np.int32([5, 6, 7]), "1", Row({"rewards": rewards}, "row 1")) for rewards in groups]
    with closing(Runner(one_task(replace(environment, **settings), rewards), lambda: sampler, print)) as runner:
        return runner.collect(requests(problems, (0, 1), len(groups[0]), Sampling(50.0)))


def batch_of(groups):
    return grpo.batch_of(groups, GRPOConfig(), 40)


def test_a_group_is_scored_while_others_are_still_sampled(parts, monkeypatch):
    (rewards, sampler), scoring, waits = parts, threading.Event(), []
    engine, score, generate = sampler.engines.worker, rewards.score, sampler.engines.worker.generate
    monkeypatch.setattr(rewards, "score", lambda call: scoring.set() or score(call))
    monkeypatch.setattr(engine, "generate", lambda new: waits.append(bool(new) or scoring.wait(60)) or generate(new))
    collect(parts, *[[0, 0]] * 6, max_new_tokens=4)
    assert len(waits) > 1 and all(waits)


def test_two_groups_with_one_prompt_stay_apart(parts):
    groups = collect(parts, [2, 2], [5, 5])
    assert not batch_of(groups).per_target["advantage"].any()
    assert len({episode.sampled_tokens.tobytes() for episode in summary.episodes_of(groups)}) == 4


def test_each_turn_of_each_episode_is_a_draw_of_its_own(parts):
    (rewards, sampler), turns = parts, []

    class ThreeTurns(SingleTurn):
        async def play(self, problem, complete):
            episodes = [await super().play(problem, complete) for _ in range(3)]
            turns.extend(episode.sampled_tokens.tobytes() for episode in episodes)
            return episodes[-1]

    problem = Problem("q", np.int32([5, 6, 7]), "1", Row({"rewards": [0, 0]}, "row 1"))
    environment = ThreeTurns(tiny.tokenizer(), 40, 100, frozenset({tiny.EOS}))
    with closing(Runner(one_task(environment, rewards), lambda: sampler, print)) as runner:
        runner.collect(requests([problem], (0, 1), 2, Sampling(50.0)))
    assert len(set(turns)) == 6


def test_a_failure_is_counted_and_left_out_of_the_mean(parts):
    groups = collect(parts, [1, 1, None, 1])
    assert not batch_of(groups).per_target["advantage"].any()
    metrics = training_metrics(groups)
    assert (metrics["train/reward"], metrics["train/reward_failures"]) == (1, 1)


def test_all_rewards_failing_stops_the_run(parts):
    with pytest.raises(UserError, match=r"failed for all 4 completions.*returned None for row 1"):
        summary.check_any_scored(collect(parts, [None] * 4))


def test_sampled_ids_reach_training_without_being_encoded_again(parts):
    groups, tokenizer = collect(parts, [0] * 400), tiny.tokenizer()
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert tokenizer.encode("ab") == [ab]
    batch = batch_of(groups)
    targets = batch.tokens[batch.mask].tolist()
    assert targets == [token for episode in groups[0].episodes for token in episode.sampled_tokens]
    assert (a, b) in pairwise(targets)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"max_length": 10}, "max_total_sequence_length"), ({"max_new_tokens": 7}, "max_new_tokens")],
)
def test_an_episode_names_the_limit_that_ended_it(parts, settings, reason):
    groups = collect(parts, [0] * 60, **settings)
    assert batch_of(groups).offsets.diff().max() == 10
    assert {(episode.stop_reason, episode.truncated) for episode in groups[0].episodes} == {
        (reason, True),
        ("end_of_turn", False),
    }


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, [0, 2, 4, 5]), ({"val_at_start": False, "val_at_end": False}, [2, 4]), ({"val_period": 0}, [])],
)
def test_validation_follows_its_keys(settings, steps):
    config = GRPOConfig(**{"val_period": 2} | settings)
    assert [step for step in range(6) if config.validates_at(step, last_step=5)] == steps
