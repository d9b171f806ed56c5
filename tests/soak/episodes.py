"""Run 256 episodes at once, whose tool hangs, crashes or returns 10 MB, and kill the driver among them.

uv run python -m tests.soak.episodes [key=value ...]

Memory must stay level, no process may be left, and the resumed run must have taken each row once.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

STEPS = 24
KILLED_IN = 21  # a step
PROMPTS = 32
GROUP = 8
ALLOWED_GROWTH_MIB = 50


def add(a: int, b: int) -> str:
    """Add.

    Args:
        a: One.
        b: Another.
    """
    time.sleep(1)
    fate = random.choices(["hang", "crash", "flood", "work"], [1, 1, 2, 6])[0]
    if fate == "hang":
        time.sleep(10**6)
    if fate == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    return "x" * 10**7 if fate == "flood" else str(a + b)


def reward(completions, number, log_metric):
    """The names of a step's metrics tell which rows it had."""
    log_metric(f"row_{number[0]}", 1)
    return [float("yes" in messages[-1]["content"]) for messages in completions]


def main():
    import psutil

    from tests.support import jobs, tool_model
    from tests.support.data import write
    from tests.support.waiting import is_running

    root = Path(tempfile.mkdtemp(prefix="episodes_"))
    rows = write(root / "rows.jsonl", [{"prompt": f"task {n}", "number": n} for n in range(STEPS * PROMPTS)])
    command = [
        *(*jobs.SCRIPT, f"policy.model_name={tool_model.save_model(root / 'model')}", f"logger.log_dir={root}/run"),
        *(f"data.train.data_path={rows}", f"env.tools={__file__}:add", f"env.reward={__file__}:reward"),
        f"grpo={{max_num_steps:{STEPS},num_prompts_per_step:{PROMPTS},num_generations_per_prompt:{GROUP}}}",
        *("grpo.max_rollout_turns=3", "env.timeout_seconds=8", "env.max_tool_output_chars=200"),
        *("policy.generation.max_new_tokens=8", "checkpointing.save_period=3", *sys.argv[1:]),
    ]
    metrics = root / "run" / "metrics.jsonl"
    peaks = {}  # by step: episodes at once, and MiB of all processes
    with (root / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        driver = psutil.Process(process.pid)
        while True:
            assert process.poll() is None, f"the run has ended; see {root}"
            step = len(metrics.read_bytes().splitlines()) + 1 if metrics.exists() else 1
            episodes, size = 0, 0
            children = [driver, *driver.children(recursive=True)]
            for child in children:
                with suppress(psutil.Error):
                    episodes += "nemo_rl.envs.fork_server" in child.cmdline() and child.ppid() != driver.pid
                    size += child.memory_full_info().pss / 2**20
            peaks.setdefault(step, []).append((episodes, size))
            if step == KILLED_IN and episodes > 20:
                process.kill()
                break
            time.sleep(0.5)
    left = [child for child in psutil.wait_procs(children, timeout=30)[1] if is_running(child)]
    resumed = subprocess.run(command, stdout=subprocess.DEVNULL).returncode

    lines = jobs.read_lines(metrics)
    for line in lines[: KILLED_IN - 1]:
        episodes, sizes = zip(*peaks[line["step"]], strict=True)
        ends = {name.rpartition("/")[2]: share for name, share in line.items() if "/ended_by/" in name and share}
        print(
            f"Step {line['step']}: up to {max(episodes)} processes of episodes, {min(sizes):,.0f} to {max(sizes):,.0f} "
            f"MiB, {line['timing/train/total_step_time']:.0f} s; "
            + ", ".join(f"{name} {share:.0%}" for name, share in ends.items())
        )
    taken = sorted(int(name.rpartition("_")[2]) for line in lines for name in line if "/logged/row_" in name)
    early = min(size for step in range(5, 9) for _, size in peaks[step])
    late = min(size for step in range(17, 21) for _, size in peaks[step])
    is_whole = taken == list(range(STEPS * PROMPTS))
    print(f"Growth from steps 5-8 to 17-20: {late - early:.0f} MiB. Left by the kill: {len(left)} processes.")
    print(f"Each row was taken once: {is_whole}. The logs are in {root}.")
    sys.exit(resumed or bool(left) or not is_whole or late - early > ALLOWED_GROWTH_MIB)


if __name__ == "__main__":
    main()
