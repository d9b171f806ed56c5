"""Kill workers and drivers of tiny runs at random moments, and compare each outcome with an unbroken run's.

uv run python -m tests.soak.kills [KILLS] [grpo] [ppo] [agents] [dpo] [key=value ...]

Each run is killed several times. GRPO, PPO and DPO must end bit for bit alike. The agents are asynchronous and so
depend on timing: there the steps must be the same, and each row must have been trained on once.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support import jobs, tiny, tool_model
from tests.support.data import write
from tests.support.outcome import outcome
from tests.support.waiting import is_running, until

KILLS_PER_RUN, STEPS_APART = 7, 4
STEPS = (KILLS_PER_RUN + 3) * STEPS_APART
COMMON = ["checkpointing.save_period=2", "cluster={gpus_per_node:0,max_restarts:10}"]
VICTIMS = {"dpo": ("policy", "driver"), "ppo": ("value", "driver", "policy", "generator")}
OTHERS_VICTIMS = ("policy", "driver", "generator")


def commands(root):
    model = tiny.save_model(root / "model", "llama")
    tasks = write(root / "tasks.jsonl", [{"prompt": f"task {n}"} for n in range(2 * STEPS)])
    return {
        "grpo": ["grpo", *jobs.tiny_job(model, root, STEPS)],
        "ppo": ["ppo", *jobs.tiny_job(model, root, STEPS, "ppo"), "ppo.policy_training_start_step=3"],
        "agents": [
            *("grpo", "recipe=async", f"policy.model_name={tool_model.save_model(root / 'tools')}"),
            *(f"data.train.data_path={tasks}", "env.agent=tests.support.openai_agent:with_openai"),
            *("grpo={num_prompts_per_step:2,num_generations_per_prompt:2}", "policy.generation.max_new_tokens=8"),
        ],
        "dpo": [
            *("dpo", f"policy.model_name={model}", f"dpo={{max_num_steps:{STEPS},max_val_samples:16}}"),
            "cluster.cpu_workers=2",
        ],
    }


def start(command, folder):
    folder.mkdir(exist_ok=True)
    program = Path(sys.executable).with_name("nemo-rl")
    words = [program, *command, *COMMON, f"logger.log_dir={folder}/run", *(word for word in sys.argv if "=" in word)]
    with (folder / "log").open("a") as log:
        return subprocess.Popen(words, stdout=log, stderr=subprocess.STDOUT, cwd=jobs.ROOT)


def steps_done(folder):
    with suppress(FileNotFoundError):
        return (folder / "run/metrics.jsonl").read_text().count("timing/train/total_step_time")
    return 0


def is_saving(folder):
    return any(folder.glob("run/checkpoints/.step_*.partial"))


def processes_of(victim, driver):
    if victim == "driver":
        return [driver]
    with suppress(psutil.Error):  # a process may end while it is looked at
        children = psutil.Process(driver.pid).children(recursive=True)
        return [c for c in children if is_running(c) and "".join(c.cmdline()).lower().startswith(f"ray::{victim}")]


def compared(folder):
    metrics, samples, state = outcome(folder / "run")
    if "train/trajectory_age_max" in metrics[-1]:
        return [row["step"] for row in metrics], sorted(sample["row"] for sample in samples)
    return metrics, samples, state


def kill(victim, driver, folder, step, rng):
    """At the start, or else at any time after that step, and then often in a save. Returns when, if it was in time."""
    until(lambda: steps_done(folder) >= step or driver.poll() is not None, jobs.DEADLINE)
    targets = until(lambda: driver.poll() is not None or processes_of(victim, driver), jobs.DEADLINE)
    time.sleep(rng.uniform(0, 0.3 if step else 8))
    awaits_a_save = step and rng.random() < 1 / 4
    while awaits_a_save and not is_saving(folder) and driver.poll() is None:
        time.sleep(0.001)
    moment = "in a save" if is_saving(folder) else "in a step" if step else "at the start"
    if driver.poll() is None and steps_done(folder) < STEPS:
        with suppress(psutil.NoSuchProcess):
            rng.choice(targets).kill()
            return moment


def trial(number, kind, command, folder, expected):
    rng, kills, driver = random.Random(number), [], start(command, folder)
    victims = VICTIMS.get(kind, OTHERS_VICTIMS)
    for turn in range(KILLS_PER_RUN):
        victim = victims[(number // 3 + turn) % len(victims)]
        step = steps_done(folder) + rng.randint(2, STEPS_APART) if turn or number % 2 else 0
        if moment := kill(victim, driver, folder, step, rng):
            kills.append((kind, victim, moment))
            if victim == "driver":
                driver.wait()
                driver = start(command, folder)
            elif not step:  # a worker that is lost at the start may end the run
                until(lambda process=driver: steps_done(folder) or process.poll() is not None, jobs.DEADLINE)
                driver = driver if driver.poll() is None else start(command, folder)
    is_same = driver.wait(jobs.DEADLINE) == 0 and compared(folder) == expected
    print(json.dumps({"run": number, "kind": kind, "same": is_same, "kills": [kill[1:] for kill in kills]}), flush=True)
    return is_same, kills


def main():
    root = Path(tempfile.mkdtemp(prefix="kills_"))
    known = commands(root)
    kinds = [word for word in sys.argv if word in known] or list(known)
    runs = -(-next((int(word) for word in sys.argv if word.isdigit()), 100) // KILLS_PER_RUN)

    def unbroken(kind):
        assert start(known[kind], root / kind).wait() == 0, f"see {root / kind}"
        return compared(root / kind)

    def broken(number):
        kind = kinds[number % len(kinds)]
        return trial(number, kind, known[kind], root / str(number), expected[kind])

    with ThreadPoolExecutor(2) as threads:
        expected = dict(zip(kinds, threads.map(unbroken, kinds), strict=True))
        same, kills = zip(*threads.map(broken, range(runs)), strict=True)
    for counts in map(Counter, zip(*(kill for run_kills in kills for kill in run_kills), strict=True)):
        print(f"{counts.total()} kills:", ", ".join(f"{name} {count}" for name, count in counts.items()))
    print(f"{sum(same)} of {runs} runs have the unbroken run's outcome. Their logs are in {root}.")
    sys.exit(not all(same))


if __name__ == "__main__":
    main()
