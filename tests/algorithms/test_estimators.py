"""GAE, per-turn credit, REINFORCE++ and GDPO, each against plain loops."""

import math
import random
from dataclasses import replace
from statistics import fmean, stdev, variance

import pytest
import torch

import nemo_rl
from nemo_rl import Batch, Group, advantages
from nemo_rl.algorithms import grpo
from nemo_rl.base.failure import Failure
from nemo_rl.rollouts.scores import Score
from tests.support import jobs, oracle, papers, ppo_oracle
from tests.support.episodes import episode


def turns(rewards, lengths=None, **score):
    """An episode with a reward for each turn."""
    built = episode([([4], [5] * n, [0] * n) for n in lengths or [1] * len(rewards)], 0)
    return replace(built, score=Score(**{"reward": sum(rewards), "turn_rewards": rewards} | score))


def estimate(estimator, episodes):
    return [each.advantage for each in advantages.with_advantages(Group(None, 0, episodes), estimator).episodes]


@pytest.mark.parametrize(("gamma", "lam"), [(1, 1), (1, 0.95), (0.9, 0), (0, 0.5), (0.999, 0.999)])
def test_gae_runs_through_each_episodes_sequences_wherever_they_stand(gamma, lam):
    rng = random.Random(0)
    masks = [[0] + [rng.random() < 0.7 for _ in range(length)] for length in (5, 0, 1, 3000, 17, 2, 64)]
    numbers = [7, 7, 3, 9, 7, 3, 1]
    batch = Batch.from_sequences([[4] * len(mask) for mask in masks], masks).with_sequences(episode=numbers)
    rewards, values = torch.randn(2, batch.num_targets, generator=torch.Generator().manual_seed(0))
    of_target = [number for number, mask in zip(numbers, masks, strict=True) for _ in range(sum(mask))]
    expected = torch.zeros(batch.num_targets)
    for number in set(numbers):
        rows = [row for row, owner in enumerate(of_target) if owner == number]
        expected[rows] = torch.tensor(ppo_oracle.gae(rewards[rows].tolist(), values[rows].tolist(), gamma, lam))
    torch.testing.assert_close(advantages.gae(batch, rewards, values, gamma, lam), expected)


def test_a_batch_without_targets_has_no_advantages_and_equal_ones_whiten_to_zero():
    nothing = torch.zeros(0)
    assert not len(advantages.whiten(advantages.gae(Batch.from_sequences([[4]], [[0]]), nothing, nothing)))
    assert not advantages.whiten(torch.full([7], 0.1)).any() and not advantages.whiten(torch.ones(1)).any()
    with pytest.raises(nemo_rl.UserError, match="on_last_targets"):
        advantages.gae(Batch.from_sequences([[4, 5, 6]], [[0, 1, 1]]), torch.ones(1), torch.ones(2))


def test_a_sequences_reward_goes_to_its_last_target():
    batch = Batch.from_sequences([[4, 5, 6, 7], [4], [4, 5]], [[0, 1, 1, 0], [0], [0, 1]])
    assert batch.on_last_targets([2.0, 9.0, -1.0]).tolist() == [0, 2, -1]


def test_each_turn_is_credited_with_what_follows_it():
    episodes = [turns([1.0, 0.0, 2.0], [2, 1, 3]), turns([0.0, 3.0, 2.0]), turns([0.5, 1.0], [1, 2])]
    first, second, third = (papers.standardised(returns) for returns in ([3, 5, 1.5], [2, 5, 1], [2, 2, 1]))
    expected = [[first[0]] * 2 + [second[0]] + [third[0]] * 3, [first[1], second[1], third[1]]]
    expected.append([first[2]] + [second[2]] * 2)
    for actual, row in zip(estimate(advantages.TurnReturns(), episodes), expected, strict=True):
        assert actual.tolist() == pytest.approx(row)


def test_turns_after_the_one_that_matters_get_exactly_nothing():
    actual = estimate(advantages.TurnReturns(), [turns([0.1, 1.0, 0.1, 0.3]), turns([0.1, 0.0, 0.1, 0.3])])
    assert actual[0].tolist()[2:] == actual[1].tolist()[2:] == [0, 0] and actual[0][1] > 0 > actual[1][1]


def test_with_rewards_only_at_the_end_turn_returns_are_grpo():
    episodes = [turns([0.0] * n + [reward]) for n, reward in enumerate([1.0, 0.0, 0.25, 2.0])]
    episodes[1] = replace(episodes[1], length_penalty=0.5)
    episodes.append(episode([], 0.0))  # it ended before its first turn
    by_turn, whole = (estimate(kind(), episodes) for kind in (advantages.TurnReturns, advantages.GroupRelative))
    assert [row.tolist() for row in by_turn] == [pytest.approx([a] * ((n + 1) % 5)) for n, a in enumerate(whole)]


def test_a_failure_gains_nothing_at_any_turn():
    failed = turns([-5.0, 0.0], reward=-1.0, failures=[Failure("raised", "error")])  # its last turn would have +4
    actual = estimate(advantages.TurnReturns(), [turns([0.0, -1.0]), turns([0.0, 1.0]), failed])
    assert (actual[2] <= actual[0]).all()


def scored(weights, **parts):
    reward = sum(weights.get(name, 1) * value for name, value in parts.items())
    return turns([reward], parts=parts, weights=weights)


def test_gdpo_normalises_each_function_and_then_the_step():
    weights = {"format": 0.5, "cost": -2.0}
    columns = [
        {"right": [0, 1, 1, 0], "format": [1, 1, 0, 0], "cost": [300, 100, 700, 200]},
        {"right": [1, 0, 0, 0], "format": [1, 1, 1, 1], "cost": [5, 6, 9, 5]},
    ]
    groups, sums = [], []
    for parts in columns:
        episodes = [scored(weights, **{name: values[i] for name, values in parts.items()}) for i in range(4)]
        groups.append(advantages.with_advantages(Group(None, 0, episodes), advantages.Decoupled()))
        normalised = {name: papers.standardised(values) for name, values in parts.items()}
        sums += [sum(weights.get(name, 1) * values[i] for name, values in normalised.items()) for i in range(4)]
    actual = [each.advantage for group in advantages.with_unit_deviation(groups) for each in group.episodes]
    assert actual == pytest.approx([(value - fmean(sums)) / (stdev(sums) + 1e-6) for value in sums], abs=1e-6)


def test_under_gdpo_a_failure_is_the_worst_in_every_function_also_of_a_negative_weight():
    weights = {"cost": -1.0}
    failed = turns([-9.0], parts={"right": 1.0, "cost": None}, failures=[Failure("raised", "error")])
    episodes = [scored(weights, right=0.0, cost=9.0), scored(weights, right=1.0, cost=2.0), failed, turns([math.nan])]
    worst, best, of_failed, unscored = estimate(advantages.Decoupled(), episodes)
    assert of_failed == worst < best and unscored == 0


def first(completion_ids):
    return [float(ids[0]) for ids in completion_ids]


def last(completion_ids):
    return [ids[-1] / 1000 for ids in completion_ids]


@pytest.fixture
def train(model_folder, tmp_path, monkeypatch):
    """Runs a job, and returns the batch that its last step trained on."""
    batches, update = [], grpo.update
    monkeypatch.setattr(
        grpo, "update", lambda policy, batch, *rest: batches.append(batch) or update(policy, batch, *rest)
    )

    def run(recipe, steps, reward, config):
        config = config | {"policy.model_name": model_folder(), "cluster.runtime": "local", "recipe": recipe}
        config |= {"logger.log_dir": tmp_path / "run", "policy.optimizer.kwargs.lr": 1e-2, "grpo.max_num_steps": steps}
        config |= {"grpo.val_period": 0, "policy.generation.max_new_tokens": 5}
        nemo_rl.train("grpo", config, reward=reward)
        return batches[-1]

    return run


def sequences_of(batch):
    bounds = list(zip(batch.offsets[:-1], batch.offsets[1:], strict=True))
    return [batch.tokens[a:b].tolist() for a, b in bounds], [batch.mask[a:b].tolist() for a, b in bounds]


@pytest.mark.parametrize("size", [1, 3])
def test_reinforce_plus_plus_matches_its_paper(train, model_folder, tmp_path, size):
    config = {"grpo.num_generations_per_prompt": size, "grpo.adv_estimator.minus_baseline": size > 1}
    config |= {"loss_fn.reference_policy_kl_penalty": 2.0}
    train("reinforce_plus_plus", 1, first, config)
    with nemo_rl.connect({"policy.model_name": tmp_path / "run", "cluster.runtime": "local"}) as session:
        session.policy.export(tmp_path / "after_one_step")
    batch = train("reinforce_plus_plus", 2, first, config)

    sequences, masks = sequences_of(batch)
    models = (oracle.load(folder) for folder in (tmp_path / "after_one_step", model_folder()))
    old, reference = (oracle.all_logprobs(model, sequences, masks) for model in models)
    rewards = [tokens[mask.index(True)] for tokens, mask in zip(sequences, masks, strict=True)]
    raw = []
    for i, reward in enumerate(rewards):
        baseline = fmean(rewards[i - i % size :][:size]) if size > 1 else 0
        raw += [reward - baseline - 2.0 * (old[i] - reference[i])[t:].sum().item() for t in range(len(old[i]))]
    expected = [(value - fmean(raw)) / (variance(raw) + 1e-8) ** 0.5 for value in raw]
    assert batch.per_target["advantage"].tolist() == pytest.approx(expected, abs=1e-4)
    assert jobs.read_lines(tmp_path / "run/metrics.jsonl")[-1]["train/kl_penalty"] > 0


def test_the_gdpo_recipe_uses_the_jobs_weights_and_not_the_functions_scales(train):
    config = {"grpo.num_prompts_per_step": 1, "env.reward_weights": [1, 3]}
    batch = train("gdpo", 1, [first, last], config)
    completions = [ids.tolist() for ids in batch.tokens[batch.mask].split(batch.target_counts.tolist())]
    pairs = zip(papers.standardised(first(completions)), papers.standardised(last(completions)), strict=True)
    expected = papers.standardised([a + 3 * b for a, b in pairs])
    assert batch.sequence_means(batch.per_target["advantage"]).tolist() == pytest.approx(expected, abs=1e-4)
