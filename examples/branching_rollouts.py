"""Branching rollouts, which give each part of an answer its own advantage. A small model learns sums in a few minutes.

    uv run examples/branching_rollouts.py [--steps N] [--seed N] [key=value ...]

For each prompt, the loop samples one answer, the trunk, and cuts it into segments of a few tokens. At the start of each
segment is a fork, from which the loop samples other ways to finish the answer. These are the branches:

    prompt --+-- segment 0 --+-- segment 1 --+-- segment 2
             +-- branch      +-- branch      +-- branch
             +-- branch      +-- branch      +-- branch

The segment and the branches that leave one fork are siblings. They follow the same text, so the loop compares them with
each other, as GRPO compares the answers to one prompt.

The keys are those of the sections `policy` and `cluster`, such as cluster.runtime=local.
"""

import argparse
import random
from dataclasses import dataclass, field
from statistics import mean
from typing import Any

from torch import Tensor

import nemo_rl
from nemo_rl.envs.math import is_correct

PROMPTS_PER_STEP = 4
MAX_NEW_TOKENS = 16  # of a whole answer, whether it ends on the trunk or on a branch
SEGMENT_TOKENS = 4
BRANCHES_PER_FORK = 4
LEARNING_RATE = 2e-5

type Row = dict[str, Any]


@dataclass(frozen=True)
class Fork:
    """A point on a trunk, with the branches that leave it."""

    position: int  # how many of the trunk's tokens come before it
    branches: list[nemo_rl.Completion]
    rewards: list[float]  # of the whole answer that each branch finishes


@dataclass(frozen=True)
class Tree:
    """Everything that was sampled for one prompt."""

    row: Row
    prompt: nemo_rl.Prompt
    trunk: nemo_rl.Completion
    trunk_reward: float
    forks: list[Fork] = field(default_factory=list)  # in the order of their positions

    def prefix(self, position: int) -> nemo_rl.Prompt:
        """The prompt of the branches that leave the trunk at this position."""
        return self.prompt + self.trunk.tokens[:position]


def reward(text: str, is_cut_off: bool, row: Row) -> float:
    """An answer that the length limit has cut off earns nothing, as it may have been about to go on."""
    return float(not is_cut_off and is_correct(text, row["answer"]))


def score(policy: nemo_rl.Model, row: Row, start: list[int], ending: nemo_rl.Completion) -> float:
    """The reward of the answer that begins with the tokens `start`, and that `ending` finishes."""
    text = str(policy.tokenizer.decode(start + ending.tokens, skip_special_tokens=True))
    return reward(text, ending.stop_reason == "length", row)


def sample_trees(policy: nemo_rl.Model, rows: list[Row], rng: random.Random) -> list[Tree]:
    """Sample and score a tree for each row, with one call for all trunks and one for all branches."""
    prompts = [policy.prompt(row["question"]) for row in rows]
    trunks = policy.sample(prompts, max_new_tokens=MAX_NEW_TOKENS, seed=rng.getrandbits(32))
    trees = [
        Tree(row, prompt, trunk, trunk_reward=score(policy, row, [], trunk))
        for row, prompt, (trunk,) in zip(rows, prompts, trunks, strict=True)
    ]

    # Forks stand at fixed distances. A fork at, say, half of the trunk's length would depend on how the trunk goes on,
    # and the trunk would then not be a fair sample to compare with the branches.
    points = [(tree, position) for tree in trees for position in range(0, len(tree.trunk.tokens), SEGMENT_TOKENS)]
    groups = policy.sample(
        [tree.prefix(position) for tree, position in points],
        n=BRANCHES_PER_FORK,
        max_new_tokens=[MAX_NEW_TOKENS - position for _, position in points],  # the room that the trunk had left
        seed=rng.getrandbits(32),  # with the trunks' seed, a branch could repeat its trunk
    )
    for (tree, position), branches in zip(points, groups, strict=True):
        rewards = [score(policy, tree.row, tree.trunk.tokens[:position], branch) for branch in branches]
        tree.forks.append(Fork(position, branches, rewards))
    return trees


def sibling_advantages(tree: Tree) -> list[list[float]]:
    """For each fork, the advantage of the trunk's next segment, followed by the advantage of each branch.

    A sibling's value is the reward to expect after it, and its advantage is that value minus the mean value of the
    other siblings. For a branch and for the trunk's last segment, the value is the answer's reward. Any other segment
    leads to a fork, and its value is the mean value of the siblings there. So the loop starts at the last fork.
    """
    by_fork: list[list[float]] = []
    segment_value = tree.trunk_reward
    for fork in reversed(tree.forks):
        values = [segment_value, *fork.rewards]
        baselines = [(sum(values) - value) / (len(values) - 1) for value in values]
        by_fork.insert(0, [value - baseline for value, baseline in zip(values, baselines, strict=True)])
        segment_value = mean(values)  # of the segment that leads to this fork
    return by_fork


def to_batch(trees: list[Tree]) -> nemo_rl.Batch:
    """One sequence for each trunk and each branch, in which every sampled token is a target exactly once.

    A branch's sequence repeats a part of the trunk, but as its prompt, which carries no loss. The packer finds these
    repeats by itself, and computes the prompt and the trunk once.
    """
    prompts: list[nemo_rl.Prompt] = []
    groups: list[list[nemo_rl.Completion]] = []
    advantages: list[float] = []  # one for each sampled token, in the order of `groups`
    for tree in trees:
        by_fork = sibling_advantages(tree)

        prompts.append(tree.prompt)
        groups.append([tree.trunk])
        advantages += [by_fork[position // SEGMENT_TOKENS][0] for position in range(len(tree.trunk.tokens))]

        for fork, (_, *branch_advantages) in zip(tree.forks, by_fork, strict=True):
            prompts.append(tree.prefix(fork.position))
            groups.append(fork.branches)
            for branch, advantage in zip(fork.branches, branch_advantages, strict=True):
                advantages += [advantage] * len(branch.tokens)
    return nemo_rl.Batch.from_completions(prompts, groups).with_targets(advantage=advantages)


def policy_gradient_loss(logprobs: Tensor, batch: nemo_rl.Batch) -> Tensor:
    """Each batch gets one update, from the weights that sampled it, so there is no ratio to clip."""
    return -logprobs * batch.per_target["advantage"]


def train_step(policy: nemo_rl.Model, rows: list[Row], rng: random.Random, lr: float) -> str:
    """Sample a tree for each row, and make the better siblings of each fork likelier. Returns a line to print."""
    trees = sample_trees(policy, rows, rng)
    result = policy.forward_backward(to_batch(trees), policy_gradient_loss)
    policy.optim_step(lr=lr)

    # Only the trunk and the first fork's branches are independent answers to the prompt.
    mean_reward = mean(mean([tree.trunk_reward, *tree.forks[0].rewards]) for tree in trees)
    return f"reward {mean_reward:.3f}  computed {result.computed_tokens} of {result.num_tokens} tokens"


def accuracy(policy: nemo_rl.Model, rows: list[Row]) -> float:
    """The share of rows that the greedy answer gets right."""
    prompts = [policy.prompt(row["question"]) for row in rows]
    answers = policy.sample(prompts, max_new_tokens=MAX_NEW_TOKENS, temperature=0)
    return mean(score(policy, row, [], answer) for row, (answer,) in zip(rows, answers, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=42)
    arguments = parser.parse_intermixed_args()

    training_rows = nemo_rl.arithmetic_rows(validation=False)
    validation_rows = nemo_rl.arithmetic_rows(validation=True)
    rng = random.Random(arguments.seed)

    with nemo_rl.connect(arguments.overrides) as session:
        policy = session.policy
        print(f"accuracy before: {accuracy(policy, validation_rows):.1%}", flush=True)
        for step in range(arguments.steps):
            rows = rng.sample(training_rows, PROMPTS_PER_STEP)
            lr = LEARNING_RATE * (1 - step / arguments.steps)
            print(f"step {step + 1:3}  {train_step(policy, rows, rng, lr)}", flush=True)
        print(f"accuracy after: {accuracy(policy, validation_rows):.1%}")


if __name__ == "__main__":
    main()
