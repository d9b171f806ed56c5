from contextlib import closing
from dataclasses import replace
from itertools import pairwise

import pytest

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.algorithms.rollouts import Collector
from nemo_rl.algorithms.selection import training_batch
from nemo_rl.base.workers import LocalGroup
from nemo_rl.data.problems import Problem
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError
from nemo_rl.generation.driver import Generator
from nemo_rl.nn.sampling import Sampling
from nemo_rl.rewards.config import EnvConfig
from nemo_rl.rewards.pool import Rewards
from nemo_rl.tracking.timer import Timer
from tests.support import tiny
from tests.support.engines import engine_for


@pytest.fixture(scope="module")
def collector(model_folder):
    with closing(Rewards(EnvConfig(reward="tests.support.rewards:given"), ["rewards"])) as rewards:
        generator = Generator(LocalGroup(engine_for(model_folder(), batch_size=1)))
        yield Collector(generator, rewards, tiny.tokenizer(), 40, 100)


def collect(collector, *groups, **settings):
    problems = [Problem("q", [5, 6, 7], "1", Row({"rewards": rewards}, "row 1")) for rewards in groups]
    return replace(collector, **settings).collect(problems, len(groups[0]), Sampling(50.0), (0, 1), Timer())


def batch_of(scored):
    return training_batch(scored.groups, GRPOConfig(), 40)


def test_a_group_is_handed_to_the_reward_before_the_next_is_generated(collector, monkeypatch):
    events, engine, submit = [], collector.generator.engines.worker, collector.rewards.submit
    hook = engine.model.register_forward_pre_hook(lambda *_: events.append("forward"))
    monkeypatch.setattr(collector.rewards, "submit", lambda call: events.append("reward") or submit(call))
    collect(collector, [0, 0], [0, 0], max_new_tokens=1)
    hook.remove()
    assert events == ["forward", "reward"] * 2


def test_g2_two_groups_with_one_prompt_stay_apart(collector):
    scored = collect(collector, [2, 2], [5, 5])
    assert not batch_of(scored).per_target["advantage"].any()
    assert len({tuple(rollout.completion.tokens) for rollout in scored.rollouts}) == 4


def test_g3_a_failure_is_counted_and_left_out_of_the_mean(collector):
    scored = collect(collector, [1, 1, None, 1])
    assert not batch_of(scored).per_target["advantage"].any()
    metrics = scored.training_metrics()
    assert (metrics["train/reward"], metrics["train/reward_failures"]) == (1, 1)


def test_g3_all_rewards_failing_stops_the_run(collector):
    with pytest.raises(UserError, match=r"failed for all 4 completions.*returned None for row 1"):
        collect(collector, [None] * 4).check_any_scored()


def test_g6_sampled_ids_reach_training_without_being_encoded_again(collector):
    scored, tokenizer = collect(collector, [0] * 400), tiny.tokenizer()
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert tokenizer.encode("ab") == [ab]
    batch = batch_of(scored)
    targets = batch.tokens[batch.mask].tolist()
    assert targets == [token for rollout in scored.rollouts for token in rollout.completion.tokens]
    assert (a, b) in pairwise(targets)


def test_a_completion_ends_where_the_sequence_is_full(collector):
    assert batch_of(collect(collector, [0] * 8, max_length=10)).offsets.diff().max() == 10


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, [0, 2, 4, 5]), ({"val_at_start": False, "val_at_end": False}, [2, 4]), ({"val_period": 0}, [])],
)
def test_validation_follows_its_keys(settings, steps):
    config = GRPOConfig(**{"val_period": 2} | settings)
    assert [step for step in range(6) if config.validates_at(step, last_step=5)] == steps
