"""Run the default GRPO job as a user would, and report how it learns or what packing saves.

uv run benchmarks/default_task.py learning [key=value ...]
uv run benchmarks/default_task.py batching [key=value ...]
"""

import argparse
import time

from runs import MODES, column, run

SEEDS = (42, 1, 2, 3, 4)


def learning(overrides: list[str]) -> None:
    for seed in SEEDS:
        start = time.monotonic()
        metrics = run("grpo", [f"grpo.seed={seed}", *overrides])
        accuracies = " → ".join(f"{accuracy:.1%}" for accuracy in column(metrics, "validation/accuracy"))
        print(
            f"seed {seed}: accuracy {accuracies} in {time.monotonic() - start:.0f} s; "
            f"token_mult_prob_error at most {max(column(metrics, 'train/token_mult_prob_error')):.6f}"
            + "".join(f"; age at most {age}" for age in sorted(column(metrics, "train/trajectory_age_max"))[-1:]),
            flush=True,
        )


def batching(overrides: list[str]) -> None:
    """Both modes take the same gradient from the same seed, so they train on the same rollouts."""
    seconds, rewards = {}, {}
    for mode in ("padded", "packed"):
        metrics = run("grpo", ["grpo.val_period=0", "checkpointing.enabled=false", *MODES[mode], *overrides])
        seconds[mode] = sum(column(metrics, "timing/train/policy_training"))
        rewards[mode] = column(metrics, "train/reward")
        tokens = sum(column(metrics, "packing/computed_tokens"))
        print(f"{mode}: policy_training {seconds[mode]:.1f} s for {tokens:,} computed tokens", flush=True)
    same = sum(padded == packed for padded, packed in zip(*rewards.values(), strict=True))
    print(f"packed is {seconds['padded'] / seconds['packed']:.2f} times as fast")
    print(f"the reward is the same in {same} of {len(rewards['packed'])} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", choices=["learning", "batching"])
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    arguments = parser.parse_args()
    {"learning": learning, "batching": batching}[arguments.benchmark](arguments.overrides)
