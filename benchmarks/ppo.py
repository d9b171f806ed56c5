"""How the default PPO job learns, and what shared prefixes save in a PPO update.

uv run benchmarks/ppo.py learning [key=value ...]
uv run benchmarks/ppo.py update train.jsonl model_solutions.jsonl
"""

import argparse
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, median

import torch
from runs import column, run

import nemo_rl
from nemo_rl.algorithms.ppo import PPOJob, train_on
from nemo_rl.config.compose import compose

sys.path.append(str(Path(__file__).with_name("versus_trl")))  # its files import each other by their bare names
from work import Step, Steps, read

SEEDS = (42, 1, 2)
LAST_STEPS = 5
ROUNDS = 4  # the first one warms up, and is not counted


def learning(overrides: list[str]) -> None:
    gains = []
    for seed in SEEDS:
        start = time.monotonic()
        metrics = run("ppo", [f"ppo.seed={seed}", *overrides])
        accuracies, explained = column(metrics, "validation/accuracy"), column(metrics, "critic/explained_var")
        gains.append(accuracies[-1] - accuracies[0])
        print(
            f"seed {seed}: accuracy {' → '.join(f'{accuracy:.1%}' for accuracy in accuracies)} in "
            f"{time.monotonic() - start:.0f} s; explained variance {explained[-1]:.3f} at the last step, and "
            f"{fmean(explained[-LAST_STEPS:]):.3f} over the last {LAST_STEPS}",
            flush=True,
        )
    print(f"mean gain: {100 * fmean(gains):.1f} points")


def update(problems: str, solutions: str) -> None:
    """Time whole updates of both models, with and without shared prefixes in turn, on the same groups."""
    job = compose(PPOJob)
    loss = nemo_rl.losses.ClippedLoss(job.loss_fn)
    with ExitStack() as stack:
        sessions = {}
        for shares in (True, False):
            keys = {"sequence_packing": {"share_prefixes": shares}}
            session = stack.enter_context(nemo_rl.connect({"policy": keys, "cluster.runtime": "local"}))
            session.add_model("value", keys, value_head=True)
            sessions[shares] = session

        ratios = []
        steps = Steps(session.policy.tokenizer, read(problems), read(solutions), ROUNDS).group_of_eight(examples=4)
        for number, step in enumerate(steps):
            batch, seconds, explained = to_batch(step), {}, {}
            for shares in (True, False) if number % 2 else (False, True):
                start = time.perf_counter()
                _, metrics = train_on(job, sessions[shares], batch, loss, nemo_rl.Sampling(), trains_policy=True)
                seconds[shares], explained[shares] = time.perf_counter() - start, metrics["critic/explained_var"]
            ratios.append(seconds[False] / seconds[True])
            print(
                f"round {number}: a prompt of {len(step.prompts[0])} tokens and {batch.num_targets} targets; "
                f"{seconds[True]:.1f} s shared, {seconds[False]:.1f} s unshared, {ratios[-1]:.2f} times; "
                f"explained variance {explained[True]:.6f} and {explained[False]:.6f}",
                flush=True,
            )
    print(f"shared prefixes: {median(ratios[1:]):.2f} times as fast ({min(ratios[1:]):.2f} to {max(ratios[1:]):.2f})")


def to_batch(step: Step) -> nemo_rl.Batch:
    pairs = list(zip(step.prompts, step.completions, strict=True))
    batch = nemo_rl.Batch.from_sequences(
        [prompt + completion for prompt, completion in pairs],
        [[0] * len(prompt) + [1] * len(completion) for prompt, completion in pairs],
    )
    rewards = batch.on_last_targets(torch.tensor(step.rewards))
    return batch.with_targets(reward=rewards, generation_logprobs=torch.zeros(batch.num_targets))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["learning", "update"])
    parser.add_argument("words", nargs="*", help="overrides for `learning`, or the two data files for `update`")
    arguments = parser.parse_args()
    if arguments.benchmark == "learning":
        learning(arguments.words)
    else:
        update(*arguments.words)
