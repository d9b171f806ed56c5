"""What the default GRPO job spends on other things than computing: before its first step, and in each.

uv run benchmarks/overhead.py [key=value ...]
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from statistics import median
from typing import Any

from runs import EXAMPLES, column

import nemo_rl
from nemo_rl.algorithms.grpo import GRPOJob

COMMAND = [sys.executable, str(EXAMPLES / "run_grpo.py")]
STEPS = 10


def seconds_to_exit(argument: str) -> float:
    start = time.perf_counter()
    subprocess.run([*COMMAND, argument], capture_output=True)
    return time.perf_counter() - start


def start_up(overrides: list[str]) -> None:
    for argument in ("--help", "grpo.sed=1"):
        print(f"{argument}: {median(seconds_to_exit(argument) for _ in range(3)):.2f} s")
    with tempfile.TemporaryDirectory() as folder:
        metrics, start = Path(folder, "metrics.jsonl"), time.time()
        settings = [f"logger.log_dir={folder}", "grpo.max_num_steps=1", "grpo.val_at_end=false"]
        command = [*COMMAND, *settings, "checkpointing.enabled=false", *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        ended = metrics.stat().st_mtime - start
        step = json.loads(metrics.read_text().splitlines()[-1])["timing/train/total_step_time"]
    print(f"The first step begins after {ended - step:.1f} s, validation included, and ends after {ended:.1f} s.")


def clock_calls(worker: Any, *names: str) -> None:
    """Runs in a worker's process. Records when each call of these methods began and ended."""
    worker.clocked_calls = []

    def clocked(method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            start = time.time()
            result = method(*args)
            worker.clocked_calls.append((start, time.time()))
            return result

        return call

    for name in names:
        setattr(worker, name, clocked(getattr(worker, name)))


def within_steps(overrides: list[str]) -> None:
    calls: list[tuple[float, float]] = []

    class ClockedJob(GRPOJob):
        def train(self, run: nemo_rl.Run) -> None:
            workers = run.policy.driver.workers
            workers.apply(clock_calls, "forward_backward", "step")
            super().train(run)
            calls.extend(workers.apply(lambda worker: worker.clocked_calls)[0])

    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr):
        settings = [f"logger.log_dir={folder}", f"grpo.max_num_steps={STEPS + 1}", "grpo.val_period=0"]
        nemo_rl.train(ClockedJob, [*settings, "checkpointing.enabled=false", *overrides])
        metrics = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()][1:]
    whole = calls[-1][1] - calls[1][1]  # from the end of the first optimizer step to the end of the last
    phases = "generation", "reward_calculation", "refit"
    parts = {name: sum(column(metrics, f"timing/train/{name}")) for name in phases}
    parts["the policy's computing"] = sum(end - start for start, end in calls[2:])
    parts["planning, transfer and logging"] = whole - sum(parts.values())
    print(f"A step takes {whole / STEPS:.2f} s:", "; ".join(f"{name} {s / whole:.1%}" for name, s in parts.items()))


if __name__ == "__main__":
    start_up(sys.argv[1:])
    within_steps(sys.argv[1:])
