"""examples/branching_rollouts.py with a tiny model, against plain loops and plain transformers."""

import random
import runpy
import sys
from statistics import mean
from types import SimpleNamespace

import pytest

import nemo_rl
from tests.support import jobs, oracle, tiny
from tests.support.ranks import take_gradients
from tests.support.training import TOLERANCE

ROWS = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(6)]
LIMIT, SEGMENT, BRANCHES = 8, 3, 3


def load_example(**replacements):
    names = runpy.run_path(str(jobs.ROOT / "examples/branching_rollouts.py"))["main"].__globals__
    names.update(replacements)
    return SimpleNamespace(**names)


def digits(text, is_cut_off=False, row=None):
    """A tiny model cannot learn sums, so it is paid for digits."""
    return sum(map(str.isdigit, text)) / LIMIT


@pytest.fixture
def example():
    return load_example(reward=digits, MAX_NEW_TOKENS=LIMIT, SEGMENT_TOKENS=SEGMENT, BRANCHES_PER_FORK=BRANCHES)


@pytest.fixture
def policy(connect):
    """The stop strings end some answers early."""
    return connect(budget=2048, generation={"stop_strings": list("cdefgh")}).policy


@pytest.fixture
def trees(example, policy):
    trees = example.sample_trees(policy, ROWS, random.Random(0))
    assert {len(tree.forks) for tree in trees} == {1, 2, 3}, "the tests need trunks of several lengths"
    return trees


def pieces(tree):
    """Every segment and every branch as (the tokens before it, its tokens, its advantage), by plain recursion."""
    trunk, forks = tree.trunk.tokens, {fork.position: fork.branches for fork in tree.forks}

    def reward(answer):
        return digits("".join(tiny.VOCABULARY[token] for token in answer))

    def siblings(start):
        """The tokens and the value of each way to go on after `start` tokens of the trunk."""
        end = start + SEGMENT
        segment_value = mean(value for _, value in siblings(end)) if end < len(trunk) else reward(trunk)
        branches = [(branch.tokens, reward(trunk[:start] + branch.tokens)) for branch in forks[start]]
        return [(trunk[start:end], segment_value), *branches]

    for start in range(0, len(trunk), SEGMENT):
        for index, (tokens, value) in enumerate(siblings(start)):
            others = [other for other_index, (_, other) in enumerate(siblings(start)) if other_index != index]
            yield [*tree.prompt, *trunk[:start]], tokens, value - mean(others)


def test_the_advantages_of_the_guides_tree(example):
    forks = [example.Fork(0, [], rewards=[0, 0]), example.Fork(SEGMENT, [], rewards=[1, 1])]
    first, second = example.sibling_advantages(example.Tree({}, [], None, trunk_reward=0, forks=forks))
    assert first == pytest.approx([2 / 3, -1 / 3, -1 / 3]) and second == pytest.approx([-1, 1 / 2, 1 / 2])


def test_branches_leave_at_each_segment_and_have_the_trunks_length_limit(trees):
    for tree in trees:
        assert [fork.position for fork in tree.forks] == list(range(0, len(tree.trunk.tokens), SEGMENT))
        for fork in tree.forks:
            assert len(fork.branches) == BRANCHES
            for branch in fork.branches:
                length = fork.position + len(branch.tokens)
                assert length == LIMIT if branch.stop_reason == "length" else length <= LIMIT
    assert trees[0].trunk.tokens != trees[0].forks[0].branches[0].tokens  # one seed for both calls would tie them


def test_each_sampled_token_is_a_target_once_with_the_advantage_of_its_piece(example, trees):
    """A target is known by its sequence up to and including itself."""
    expected = sorted(
        (before + tokens[: index + 1], round(advantage, 5))
        for tree in trees
        for before, tokens, advantage in pieces(tree)
        for index in range(len(tokens))
    )
    batch = example.to_batch(trees)
    sequences = [batch.select([index]) for index in range(len(batch))]
    actual = sorted(
        (sequence.tokens[: position + 1].tolist(), advantage)
        for sequence in sequences
        for position, advantage in zip(
            sequence.mask.nonzero()[:, 0], sequence.per_target["advantage"].tolist(), strict=True
        )
    )
    assert [target for target, _ in actual] == [target for target, _ in expected]
    assert [value for _, value in actual] == pytest.approx([value for _, value in expected], abs=1e-5)
    assert len({value for _, value in expected}) > 10


def test_the_gradient_matches_the_oracle_and_the_trunk_is_computed_once(example, policy, trees):
    result = policy.forward_backward(example.to_batch(trees), example.policy_gradient_loss)

    model, total, count, fed = oracle.load(policy.config.model_name), 0, 0, set()
    for before, tokens, advantage in (piece for tree in trees for piece in pieces(tree)):
        sequence = before + tokens
        total -= advantage * oracle.logprobs(model, sequence, [0] * len(before) + [1] * len(tokens)).sum()
        count += len(tokens)
        fed |= {tuple(sequence[:end]) for end in range(1, len(sequence))}
    assert oracle.error(result.loss, total / count) < TOLERANCE
    gradients = policy.driver.workers.apply(take_gradients)[0]
    assert oracle.gradient_error(gradients, oracle.gradients(model, total / count)) < TOLERANCE

    # `fed` has each token of the tree once, however many sequences pass through it.
    assert result.computed_tokens == len(fed) < result.num_tokens / 3


def test_a_branch_is_scored_with_the_trunk_before_it_and_only_if_it_finishes(policy):
    start = policy.tokenizer.encode("6 + 6 = 1", add_special_tokens=False)
    two, three = policy.tokenizer.convert_tokens_to_ids(["2", "3"])
    endings = [([two, tiny.EOS], "stop_token"), ([three, tiny.EOS], "stop_token"), ([two], "length")]
    branches = [nemo_rl.Completion(tokens, [], reason, "") for tokens, reason in endings]
    assert [load_example().score(policy, {"answer": "12"}, start, branch) for branch in branches] == [1, 0, 0]


@pytest.mark.slow
def test_the_script_learns_its_reward(model_folder, monkeypatch, capsys):
    settings = [f"policy.model_name={model_folder()}", "cluster.runtime=local", "cluster.gpus_per_node=0"]
    monkeypatch.setattr(sys, "argv", ["branching_rollouts.py", *settings, "--steps", "12"])
    load_example(reward=digits, MAX_NEW_TOKENS=LIMIT, LEARNING_RATE=2e-2).main()
    rewards = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert len(rewards) == 12 and rewards[-1] > rewards[0] + 0.3
