"""Time and memory of a mixture as its sets and rows grow: `uv run benchmarks/many_sets.py MODEL`.

Each figure is that of a GRPO job of five steps with the curriculum, from an empty cache, in a process of its own. Every
set has its own system prompt and holds out two rows. The time leaves out the imports, and the memory is the peak above
the memory after the imports. Name a small model, or its cost hides that of the data.
"""

import json
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from multiprocessing import get_context
from pathlib import Path

import nemo_rl

SIZES = ((4, 100), (40, 100), (400, 100), (4, 1_000), (4, 10_000), (4, 100_000))  # sets, and rows in each


def length(completions: list[str]) -> list[int]:
    return [len(completion) for completion in completions]


def peak_mebibytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def measure(model: str, num_sets: int, num_rows: int) -> str:
    with tempfile.TemporaryDirectory() as folder:
        sets = []
        for number in range(num_sets):
            path = Path(folder, f"set_{number}.jsonl")
            with path.open("w") as file:
                for row in range(num_rows):
                    print(json.dumps({"prompt": f"what is {number} + {row}?"}), file=file)
            sets.append({"data_path": str(path), "system_prompt": f"task {number}", "split_validation_size": 2})
        config = {
            "policy.model_name": model,
            "policy.generation.max_new_tokens": 2,
            "grpo": {"max_num_steps": 5, "curriculum": {"enabled": True}},
            "data": {"train": sets, "cache_dir": folder},
            "cluster.runtime": "local",
            "logger.log_dir": f"{folder}/run",
        }
        import_module("nemo_rl.run.launch")
        memory_before = peak_mebibytes()
        start = time.perf_counter()
        with redirect_stdout(StringIO()):
            nemo_rl.train("grpo", config, reward=length)
        return f"{time.perf_counter() - start:.1f} s, {peak_mebibytes() - memory_before:.0f} MiB"


def main(model: str) -> None:
    for num_sets, num_rows in SIZES:
        with ProcessPoolExecutor(1, mp_context=get_context("spawn")) as process:
            result = process.submit(measure, model, num_sets, num_rows).result()
        print(f"{num_sets} sets of {num_rows:,} rows: {result}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
