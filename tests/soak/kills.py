"""Kill a worker or the driver of a tiny GRPO run at random moments, and compare each outcome with an unbroken run's.

uv run python -m tests.soak.kills [TRIALS] [key=value ...]

An asynchronous run depends on timing, so there only the rows and the number of steps must be the same.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import jobs, tiny
from tests.support.outcome import outcome
from tests.support.waiting import is_running, until

STEPS = 12
VICTIMS = ("policy", "driver", "generator")
OVERRIDES = [own for own in sys.argv[1:] if "=" in own]


def start(model, folder):
    overrides = [*jobs.tiny_job(model, folder, STEPS), "cluster.cpu_workers=2", "checkpointing.save_period=2"]
    overrides += OVERRIDES
    with (folder / "log").open("a") as log:
        return subprocess.Popen([*jobs.SCRIPT, *overrides], stdout=log, stderr=subprocess.STDOUT)


def steps_done(folder):
    path = folder / "run" / "metrics.jsonl"
    return path.read_text().count("\n") - 1 if path.exists() else -1


def compared(folder):
    metrics, samples, state = outcome(folder / "run")
    if "train/trajectory_age_max" in metrics[-1]:
        return [row["step"] for row in metrics], sorted(own["row"] for own in samples)
    return metrics, samples, state


def trial(model, root, number, expected):
    """Every fourth kill waits for a save, and every tenth hits the start. The others come at any time of any step."""
    rng, folder, victim = random.Random(number), root / str(number), VICTIMS[number % 3]
    folder.mkdir()
    process = start(model, folder)

    def candidates():
        if victim == "driver":
            return [psutil.Process(process.pid)] if (folder / "run").exists() else []
        with suppress(psutil.Error):  # a process may end while it is looked at
            children = psutil.Process(process.pid).children(recursive=True)
            return [c for c in children if is_running(c) and "".join(c.cmdline()).lower().startswith(f"ray::{victim}")]

    def saving():
        return any(folder.glob("run/checkpoints/.step_*.partial"))

    target = rng.choice(until(candidates, jobs.DEADLINE))
    if number % 10 == 9:
        time.sleep(rng.uniform(0, 8))
    else:
        step = rng.randrange(STEPS - 4)
        until(lambda: steps_done(folder) >= step, jobs.DEADLINE)
        time.sleep(rng.uniform(0, 0.5))
        while number % 4 == 0 and not saving() and process.poll() is None:
            time.sleep(0.001)
    moment = f"after step {steps_done(folder)}{', in a save' * saving()}".replace("after step -1", "at the start")
    target.kill()
    ending = "by itself" if process.wait(jobs.DEADLINE) == 0 else f"after a rerun ({start(model, folder).wait()})"
    same = compared(folder) == expected
    print(json.dumps({"trial": number, "killed": victim, "moment": moment, "ended": ending, "same": same}), flush=True)
    return same


if __name__ == "__main__":
    root = Path(tempfile.mkdtemp(prefix="kills_"))
    model = tiny.save_model(root / "model", "llama")
    (root / "unbroken").mkdir()
    assert start(model, root / "unbroken").wait() == 0
    expected, trials = compared(root / "unbroken"), next((int(own) for own in sys.argv[1:] if own.isdigit()), 20)
    with ThreadPoolExecutor(2) as threads:
        same = sum(threads.map(lambda number: trial(model, root, number, expected), range(trials)))
    print(f"{same} of {trials} runs have the unbroken run's outcome. Their logs are in {root}.")
    sys.exit(same != trials)
