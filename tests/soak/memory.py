"""Watch the memory of a tiny GRPO run's processes, and of Ray's object store, over 500 steps.

uv run python -m tests.soak.memory [key=value ...]
"""

import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import psutil

from tests.support import jobs, tiny

STEPS, EVERY, ALLOWED_GROWTH_MIB = 500, 100, 20


def measure(driver):
    """Private memory by kind of process. The store's is what its shared mapping has ever touched."""
    sizes = Counter(driver=driver.memory_full_info().uss)
    for child in driver.children(recursive=True):
        command = " ".join(child.cmdline())
        kinds = {"policy": "ray::Policy", "generator": "ray::Generator", "rewards": "nemo_rl.envs.rewards.process"}
        sizes[next((kind for kind, mark in kinds.items() if mark in command), "Ray")] += child.memory_full_info().uss
        sizes["object store"] += sum(area.pss for area in child.memory_maps() if "plasma" in area.path)
    return {kind: size / 2**20 for kind, size in sizes.items()}


if __name__ == "__main__":
    root = Path(tempfile.mkdtemp(prefix="memory_"))
    # Large enough that a refit goes through the object store.
    model = tiny.save_model(root / "model", "llama", hidden_size=128, intermediate_size=256)
    overrides = [*jobs.tiny_job(model, root, STEPS + 20), "policy.optimizer.kwargs.lr=1e-5", *sys.argv[1:]]
    rows = []
    with subprocess.Popen([*jobs.SCRIPT, *overrides], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            if line.startswith(f"Step {EVERY * (len(rows) + 1)}/"):
                rows.append(measure(psutil.Process(process.pid)))
                print(
                    line.split()[1], ", ".join(f"{kind} {size:.0f} MiB" for kind, size in rows[-1].items()), flush=True
                )
    growth = max(rows[-1][kind] - rows[0][kind] for kind in rows[0])
    print(f"From step {EVERY} on, nothing grew by more than {growth:.1f} MiB.")
    sys.exit(process.returncode or growth > ALLOWED_GROWTH_MIB)
