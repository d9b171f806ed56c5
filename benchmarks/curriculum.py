"""The share of groups with equal rewards, with and without the curriculum: `uv run benchmarks/curriculum.py`.

The default model trains with the math reward on 40 prompts. It solves 8 of them, small sums, some of the time. The
other 32 are products of two four-digit numbers, which it never solves. The learning rate is low, so that this stays so.
"""

import json
import random
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from runs import column, run

SEEDS = (0, 1, 2)
STEPS = 50
FIRST_PASS_STEPS = 10  # in which the curriculum knows nothing yet
JOB = [
    *(f"grpo.max_num_steps={STEPS}", "policy.generation.max_new_tokens=10", "policy.optimizer.kwargs.lr=1e-6"),
    *("cluster.runtime=local", "checkpointing.enabled=false"),
]


def write_rows(path: Path) -> None:
    generator = random.Random(0)
    rows = [{"prompt": f"{a} + {b} =", "answer": str(a + b)} for a in (1, 2) for b in (2, 3, 4, 5)]
    for _ in range(32):
        a, b = generator.randint(1000, 9999), generator.randint(1000, 9999)
        rows.append({"prompt": f"{a} * {b} =", "answer": str(a * b)})
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def main(overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        write_rows(path)
        for seed in SEEDS:
            for enabled in (False, True):
                keys = [f"data.train.data_path={path}", f"grpo.seed={seed}", f"grpo.curriculum.enabled={enabled}"]
                shares = column(run("grpo", [*JOB, *keys, *overrides]), "train/equal_reward_groups")
                later = fmean(shares[FIRST_PASS_STEPS:])
                print(f"seed {seed}, curriculum {enabled}: {fmean(shares):.1%}; after pass 1, {later:.1%}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
