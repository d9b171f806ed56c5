"""A complete GRPO loop on the library, with no job around it. A small model learns sums in a few minutes.

    uv run examples/grpo_loop.py [--steps N] [--export FOLDER] [key=value ...]

The keys are those of the sections `policy` and `cluster`, such as cluster.runtime=local.
"""

import argparse
import random
from typing import Any

import torch
from torch import Tensor

import nemo_rl
from nemo_rl.envs.math import is_correct

PROMPTS_PER_STEP = 4
GROUP_SIZE = 8
MAX_NEW_TOKENS = 16
LEARNING_RATE = 2e-5
CLIP = 0.2

type Row = dict[str, Any]


def encode(policy: nemo_rl.Model, row: Row) -> list[int]:
    """The row's question as a prompt, in the model's chat template."""
    messages = [{"role": "user", "content": row["question"]}]
    ids: Any = policy.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    return list(ids)


def reward(completion: nemo_rl.Completion, row: Row) -> float:
    """An answer that the length limit has cut off earns nothing, as it may have been about to go on."""
    return float(completion.stop_reason != "length" and is_correct(completion.text, row["answer"]))


def clipped_loss(logprobs: Tensor, batch: nemo_rl.Batch) -> Tensor:
    """PPO's clipped objective, for each sampled token. It runs in the workers, on any part of the batch."""
    advantage = batch.per_target["advantage"]
    ratio = (logprobs - batch.per_target["generation_logprobs"]).exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)


def train_step(policy: nemo_rl.Model, rows: list[Row], seed: int, lr: float) -> str:
    """Sample a group for each row, and make the better completions of each group likelier. Returns a line to print."""
    prompts = [encode(policy, row) for row in rows]
    groups = policy.sample(prompts, n=GROUP_SIZE, max_new_tokens=MAX_NEW_TOKENS, seed=seed)

    # Both are [prompts, GROUP_SIZE]. An advantage is a reward relative to the others of its group.
    rewards = torch.tensor([[reward(sample, row) for sample in group] for row, group in zip(rows, groups, strict=True)])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)

    # Each completion is one sequence. The trainer computes each group's prompt only once.
    batch = nemo_rl.Batch.from_completions(prompts, groups)
    batch = batch.with_targets(advantage=batch.spread(advantages.flatten()))
    result = policy.forward_backward(batch, clipped_loss)
    update = policy.optim_step(lr=lr)
    return f"reward {rewards.mean():.3f}  loss {result.loss:.4f}  grad_norm {update.grad_norm:.3f}"


def accuracy(policy: nemo_rl.Model, rows: list[Row]) -> float:
    """The share of rows that the greedy answer gets right."""
    groups = policy.sample([encode(policy, row) for row in rows], max_new_tokens=MAX_NEW_TOKENS, temperature=0)
    return sum(reward(completion, row) for row, (completion,) in zip(rows, groups, strict=True)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--seed", type=int, default=42)
    parser.add_argument("--export", metavar="FOLDER", help="write the trained model here")
    arguments = parser.parse_intermixed_args()

    training_rows = nemo_rl.arithmetic_rows(validation=False)
    validation_rows = nemo_rl.arithmetic_rows(validation=True)
    chooser = random.Random(arguments.seed)

    with nemo_rl.connect(arguments.overrides) as session:
        policy = session.policy
        print(f"accuracy before: {accuracy(policy, validation_rows):.1%}", flush=True)
        for step in range(arguments.steps):
            rows = chooser.sample(training_rows, PROMPTS_PER_STEP)
            lr = LEARNING_RATE * (1 - step / arguments.steps)
            print(f"step {step + 1:3}  {train_step(policy, rows, chooser.getrandbits(32), lr)}", flush=True)
        print(f"accuracy after: {accuracy(policy, validation_rows):.1%}")
        if arguments.export:
            policy.export(arguments.export)


if __name__ == "__main__":
    main()
