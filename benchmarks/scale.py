"""What must not grow with the model: `uv run benchmarks/scale.py`. It needs Linux.

Two random models, ten times apart in size, each take twelve steps of GRPO, save after every third, and are exported.
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHAPES = {"small": (256, 1024, 8), "large": (512, 2048, 45)}  # width, MLP units and layers
STEPS, PERIOD, SHARD_MIB = 12, 3, 128
EXPORT = """
import re, sys
from nemo_rl.base.imports import hide_unneeded
hide_unneeded()
from nemo_rl.checkpoint.export import export
def peak(): return int(re.findall(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[0]) / 1024
before = peak()
export(sys.argv[1], sys.argv[2], shard_bytes=int(sys.argv[3]))
print(before, peak())
"""


def save_model(folder: Path, width: int, units: int, layers: int) -> int:
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    sizes = {"hidden_size": width, "intermediate_size": units, "num_hidden_layers": layers, "num_attention_heads": 4}
    config = AutoConfig.for_model("llama", **sizes, vocab_size=len(tokenizer), tie_word_embeddings=True)
    (model := AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def train(model: Path, run: Path) -> tuple[float, list[tuple[float, float]]]:
    """The driver's peak in MiB, and for each save but the last, how long it held up training and how long it took."""
    settings = [f"policy.model_name={model}", f"logger.log_dir={run}", f"grpo={{max_num_steps:{STEPS},val_period:0}}"]
    settings += [f"checkpointing={{save_period:{PERIOD},keep_top_k:null}}", "loss_fn.entropy_bonus=0.01"]
    job = subprocess.Popen([Path(sys.executable).with_name("nemo-rl"), "grpo", *settings], stdout=subprocess.DEVNULL)
    peak, first_seen = 0.0, dict[str, float]()
    while job.poll() is None:
        found = re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{job.pid}/status").read_text())
        peak = int(found[0]) / 1024 if found else peak
        for path in run.glob("checkpoints/*step_*"):
            first_seen.setdefault(path.name, time.perf_counter())
        time.sleep(0.02)
    if job.returncode:
        raise SystemExit("The run failed.")
    rows = {row["step"]: row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines())}
    return peak, [
        (rows[step]["timing/train/checkpointing"], first_seen[f"step_{step}"] - first_seen[f".step_{step}.partial"])
        for step in range(PERIOD, STEPS, PERIOD)
    ]


def main() -> None:
    for name, shape in SHAPES.items():
        with tempfile.TemporaryDirectory(dir=".") as scratch:
            model, run, out = (Path(scratch, part).absolute() for part in ("model", "run", "export"))
            count = save_model(model, *shape)
            driver, saves = train(model, run)
            command = [sys.executable, "-c", EXPORT, str(run), str(out), str(SHARD_MIB * 2**20)]
            before, peak = map(float, subprocess.check_output(command).splitlines()[-1].split())
        print(f"{name}: {count / 1e6:.0f}M parameters. The driver's peak is {driver:.0f} MiB.")
        for held, whole in saves:
            print(f"  A save takes {whole:.2f} s, and holds up training for {held:.2f} s: {held / whole:.0%}.")
        print(
            f"  Export, in shards of {SHARD_MIB} MiB, peaks {peak - before:.0f} MiB above its {before:.0f}.", flush=True
        )


if __name__ == "__main__":
    main()
