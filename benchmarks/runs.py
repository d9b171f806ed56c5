"""Running a job as a user would, for the benchmarks."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLES = Path(__file__).parents[1] / "examples"
MODES = {
    "padded": ["policy.sequence_packing.enabled=false", "policy.dynamic_batching.enabled=false"],
    "dynamic": ["policy.sequence_packing.enabled=false"],
    "packed": [],
}

type Metrics = list[dict[str, float]]


def run(algorithm: str, overrides: list[str]) -> Metrics:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, str(EXAMPLES / f"run_{algorithm}.py"), f"logger.log_dir={folder}", *overrides]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def column(metrics: Metrics, name: str) -> list[float]:
    return [row[name] for row in metrics if name in row]
