"""Steps that GRPO needs with credit for each turn, and with the episode's sum: `uv run benchmarks/turn_credit.py`.

The task is `examples/small_talk`, in which one turn of eight is rewarded. The two arms differ only in
`grpo.adv_estimator.name`. A run has reached the level at the first step at which the mean training reward of its last
ten steps is at least `LEVEL`. Further arguments are config overrides for both arms.
"""

import argparse
import subprocess
import sys
import tempfile
from statistics import fmean

from runs import EXAMPLES, column, run

LEVEL = 0.8
WINDOW = 10  # steps
STEPS = 100
ESTIMATORS = ("grpo", "turn_returns")
TASK = EXAMPLES / "small_talk"


def steps_to_level(rewards: list[float]) -> int | None:
    reached = (step for step in range(WINDOW, len(rewards) + 1) if fmean(rewards[step - WINDOW : step]) >= LEVEL)
    return next(reached, None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, TASK / "prepare.py", folder], check=True, stdout=subprocess.DEVNULL)
        job = [
            *("--config", str(TASK / "grpo.yaml"), f"grpo.max_num_steps={STEPS}", "checkpointing.enabled=false"),
            *(f"policy.model_name={folder}/model", f"data.train.data_path={folder}/train.jsonl"),
            *(f"env.user={TASK}/task.py:user", f"env.reward={TASK}/task.py:repeats", *arguments.overrides),
        ]
        for seed in arguments.seeds:
            for estimator in ESTIMATORS:
                metrics = run("grpo", [*job, f"grpo.seed={seed}", f"grpo.adv_estimator.name={estimator}"])
                rewards = column(metrics, "train/reward")
                steps = steps_to_level(rewards) or f"more than {len(rewards)}"
                print(
                    f"seed {seed}, {estimator}: {steps} steps to {LEVEL}; the mean reward is {fmean(rewards):.2f} over "
                    f"all steps, and {fmean(rewards[-WINDOW:]):.2f} over the last {WINDOW}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
