"""Ten SFT steps in each batching mode: how far the curves differ, and how long they take.

uv run benchmarks/sft_modes.py data.train.data_path=train.jsonl data.validation.data_path=test.jsonl
"""

import sys

from runs import MODES, column, run

SETTINGS = [
    "sft.max_num_steps=10",
    "sft.max_val_samples=64",
    "policy.train_global_batch_size=8",
    "checkpointing.enabled=false",
]


def main(overrides: list[str]) -> None:
    curves = []
    for mode, settings in MODES.items():
        metrics = run("sft", [*SETTINGS, *settings, *overrides])
        curves.append(column(metrics, "train/loss"))
        validation = " → ".join(f"{loss:.4f}" for loss in column(metrics, "validation/val_loss"))
        tokens = sum(column(metrics, "packing/computed_tokens"))
        seconds = sum(column(metrics, "timing/train/policy_training"))
        print(f"{mode}: validation loss {validation}; {tokens:,} tokens computed in {seconds:.1f} s", flush=True)
    largest_difference = max(max(losses) - min(losses) for losses in zip(*curves, strict=True))
    print(f"train/loss differs by at most {largest_difference:.1e}")


if __name__ == "__main__":
    main(sys.argv[1:])
