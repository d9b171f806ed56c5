"""Measure the costs that must not grow with the model: `uv run benchmarks/scale.py`. It needs Linux.

Two random models, ten times apart in size, each take twelve steps of GRPO, save after every third, and are exported.
The script prints the driver's peak memory, how long a save holds up training, and the export's peak memory.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_SIZES = {
    "small": {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 8},
    "large": {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 45},
}
STEPS = 12
SAVE_PERIOD = 3
SHARD_MIB = 128

# Exports a run in a fresh process, and prints that process's peak memory in MiB before and after.
EXPORT_SCRIPT = """
import re, sys
from nemo_rl.compat.hidden_imports import hide_unneeded
hide_unneeded()
from nemo_rl.checkpoint.export import export

def peak_mib():
    return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024

before = peak_mib()
export(sys.argv[1], sys.argv[2], shard_bytes=int(sys.argv[3]))
print(before, peak_mib())
"""


class Save(NamedTuple):
    blocking_seconds: float  # how long it held up training
    total_seconds: float


def save_model(folder: Path, sizes: dict[str, int]) -> int:
    """Write a random Llama with a tokenizer, and return its number of parameters."""
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    config = AutoConfig.for_model(
        "llama", **sizes, num_attention_heads=4, vocab_size=len(tokenizer), tie_word_embeddings=True
    )
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def train(model: Path, run: Path) -> tuple[float, list[Save]]:
    """Run GRPO. Returns the driver's peak memory in MiB, and the timing of each save but the last."""
    overrides = [
        f"policy.model_name={model}",
        f"logger.log_dir={run}",
        f"grpo={{max_num_steps:{STEPS},val_period:0}}",
        f"checkpointing={{save_period:{SAVE_PERIOD},keep_top_k:null}}",
        "loss_fn.entropy_bonus=0.01",
    ]
    job = subprocess.Popen([Path(sys.executable).with_name("nemo-rl"), "grpo", *overrides], stdout=subprocess.DEVNULL)
    peak_mib = 0.0
    first_seen: dict[str, float] = {}  # when each checkpoint folder, partial or finished, appeared
    while job.poll() is None:
        peak = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
        if peak:
            peak_mib = int(peak[1]) / 1024
        for path in run.glob("checkpoints/*step_*"):
            first_seen.setdefault(path.name, time.perf_counter())
        time.sleep(0.02)
    if job.returncode:
        raise SystemExit("The run failed.")

    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    metrics_by_step = {row["step"]: row for row in rows}
    saves = []
    for step in range(SAVE_PERIOD, STEPS, SAVE_PERIOD):
        total_seconds = first_seen[f"step_{step}"] - first_seen[f".step_{step}.partial"]
        saves.append(Save(metrics_by_step[step]["timing/train/checkpointing"], total_seconds))
    return peak_mib, saves


def measure_export(run: Path, out: Path) -> tuple[float, float]:
    """The peak memory of an exporting process in MiB, before and after the export."""
    command = [sys.executable, "-c", EXPORT_SCRIPT, str(run), str(out), str(SHARD_MIB * 2**20)]
    before, after = subprocess.check_output(command).splitlines()[-1].split()
    return float(before), float(after)


def main() -> None:
    for name, sizes in MODEL_SIZES.items():
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            folder = Path(scratch).absolute()
            parameters = save_model(folder / "model", sizes)
            driver_mib, saves = train(folder / "model", folder / "run")
            before, after = measure_export(folder / "run", folder / "export")
        print(f"{name}: {parameters / 1e6:.0f}M parameters. The driver's peak is {driver_mib:.0f} MiB.")
        for blocking, total in saves:
            print(f"  A save takes {total:.2f} s, and holds up training for {blocking:.2f} s: {blocking / total:.0%}.")
        growth = after - before
        print(f"  Export, in shards of {SHARD_MIB} MiB, peaks {growth:.0f} MiB above its {before:.0f}.", flush=True)


if __name__ == "__main__":
    main()
