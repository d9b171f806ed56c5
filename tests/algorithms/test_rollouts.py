from itertools import pairwise

import pytest

from nemo_rl.algorithms.config import GRPOConfig
from nemo_rl.algorithms.rollouts import Collector
from nemo_rl.data.problems import Problem
from nemo_rl.data.rows import Row
from nemo_rl.envs.rewards import Reward
from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.generation.protocol import Generator
from nemo_rl.generation.transformers_engine import TransformersEngine
from nemo_rl.nn.sampling import Sampling
from nemo_rl.objectives.advantages import group_advantages
from nemo_rl.tracking.timer import Timer
from nemo_rl.workers import LocalGroup
from tests.support import tiny

PROBLEM = Problem("q", [5, 6, 7], "1", Row({}, "row 1"))


@pytest.fixture
def collect(model_folder):
    tokenizer = tiny.tokenizer()
    engine = TransformersEngine(model_folder(), "float32", GenerationConfig(), tokenizer)

    def run(rewards, groups=1, max_length=100):
        reward = Reward("given", lambda attempts: rewards)
        collector = Collector(Generator(LocalGroup(engine)), reward, tokenizer, 40, max_length)
        return collector.collect([PROBLEM] * groups, len(rewards) // groups, Sampling(50.0), (0, 1), Timer())

    return run


def advantages(scored):
    columns = scored.batch().per_sequence
    return group_advantages(columns["reward"], columns["group"]).tolist()


def test_g2_two_groups_with_one_prompt_stay_apart(collect):
    scored = collect([2, 2, 5, 5], groups=2)
    assert advantages(scored) == [0] * 4
    assert len({tuple(rollout.completion.tokens) for rollout in scored.rollouts}) == 4


def test_g3_a_failure_is_counted_and_left_out_of_the_mean(collect):
    scored = collect([1, 1, None, 1])
    assert advantages(scored) == [0] * 4
    metrics = scored.training_metrics()
    assert (metrics["train/reward"], metrics["train/reward_failures"]) == (1, 1)


def test_g3_all_rewards_failing_stops_the_run(collect):
    with pytest.raises(UserError, match=r"failed for all 4 completions.*returned None for row 1"):
        collect([None] * 4)


def test_g6_sampled_ids_reach_training_without_being_encoded_again(collect):
    scored, tokenizer = collect([0] * 400), tiny.tokenizer()
    a, b, ab = tokenizer.convert_tokens_to_ids(["a", "b", "ab"])
    assert tokenizer.encode("ab") == [ab]
    batch = scored.batch()
    targets = batch.tokens[batch.mask].tolist()
    assert targets == [token for rollout in scored.rollouts for token in rollout.completion.tokens]
    assert (a, b) in pairwise(targets)


def test_a_completion_ends_where_the_sequence_is_full(collect):
    assert collect([0] * 8, max_length=10).batch().offsets.diff().max() == 10


@pytest.mark.parametrize(
    ("settings", "steps"),
    [({}, [0, 2, 4, 5]), ({"val_at_start": False, "val_at_end": False}, [2, 4]), ({"val_period": 0}, [])],
)
def test_validation_follows_its_keys(settings, steps):
    config = GRPOConfig(**{"val_period": 2} | settings)
    assert [step for step in range(6) if config.validates_at(step, last_step=5)] == steps
