"""Synchronous and asynchronous GRPO on the default task, with an environment whose latency has a long tail.

uv run benchmarks/overlap.py [key=value ...]

Each episode waits for its reward. The waits are log-normal, and follow from the episode's seed, so each run has the
same ones. A run's time is that of all its steps, with the filling and draining of the buffer.
"""

import argparse
import math
import random
import tempfile
import time
from statistics import fmean

MEDIAN_SECONDS, SIGMA, LONGEST_SECONDS = 2.0, 1.2, 60.0


class Sluggish:
    def get_reward(self) -> float:
        time.sleep(min(LONGEST_SECONDS, random.lognormvariate(math.log(MEDIAN_SECONDS), SIGMA)))
        return 0.0


def main() -> None:
    import nemo_rl
    from nemo_rl.data.arithmetic import MAX_NEW_TOKENS

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--ages", type=int, nargs="+", default=[2, 4])
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    common = [f"env.environment={__file__}:Sluggish", "env.reward=math", "env.timeout_seconds=600"]
    common += [f"grpo.max_num_steps={arguments.steps}", "grpo.val_period=0", "checkpointing.enabled=false"]
    common += [f"policy.generation.max_new_tokens={MAX_NEW_TOKENS}", *arguments.overrides]
    runs = {"synchronous": ["recipe=tis"]}
    runs |= {
        f"age {age}": ["recipe=async", f"grpo.async_grpo.max_trajectory_age_steps={age}"] for age in arguments.ages
    }
    metrics = {}
    for name, overrides in runs.items():
        with tempfile.TemporaryDirectory() as folder:
            metrics[name] = nemo_rl.train("grpo", [*overrides, *common, f"logger.log_dir={folder}/run"]).metrics
    seconds = {name: fmean(row["timing/train/total_step_time"] for row in rows) for name, rows in metrics.items()}
    for name, rows in metrics.items():
        print(
            f"{name}: {seconds[name]:.1f} s a step, {seconds['synchronous'] / seconds[name]:.2f}x; "
            f"{fmean(row['timing/train/policy_training'] for row in rows):.1f} s of it training; "
            f"{sum(row.get('train/discarded_groups', 0) for row in rows)} groups discarded"
        )


if __name__ == "__main__":
    main()
