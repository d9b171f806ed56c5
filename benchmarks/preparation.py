"""Time and memory of preparing SFT data as the file grows: `uv run benchmarks/preparation.py [key=value ...]`.

Each figure is that of a whole dry run, imports included. Memory is the peak of its largest process.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import EXAMPLES

COUNTS = (1_000, 100_000, 1_000_000)
WORDS = "the of apples each week costs more than twice how many left so total is 12 7 350".split()  # noqa: SIM905


def write_rows(path: Path, count: int) -> None:
    """Write questions and answers of random words as JSON Lines."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(count):
            question, answer = (" ".join(generator.choices(WORDS, k=generator.randint(5, 45))) for _ in range(2))
            print(json.dumps({"question": question, "answer": answer}), file=file)


def measure(overrides: list[str]) -> str:
    """Run SFT as a dry run, and describe its time and peak memory."""
    start = time.monotonic()
    command = [sys.executable, str(EXAMPLES / "run_sft.py"), "dry_run=true", *overrides]
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
    if status:
        sys.exit("The run failed.")
    mebibytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return f"{time.monotonic() - start:.0f} s and {mebibytes:,.0f} MiB"


def main(overrides: list[str]) -> None:
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "rows.jsonl")
            write_rows(path, count)
            job = [f"data.train.data_path={path}", f"data.cache_dir={folder}", *overrides]
            megabytes = path.stat().st_size / 1e6
            first_run = measure(job)
            cached_run = measure(job)
            print(f"{count:,} rows, {megabytes:.0f} MB: {first_run}; cached, {cached_run}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
