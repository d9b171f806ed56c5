"""Store what the checked-out commit writes and offers, for every later release to be tested against.

    uv run python -m tests.releases.pin

It makes the folder `tests/releases/COMMIT`, which is never edited afterwards. Then delete the `surface.json` of the
release before, and its runs too if the new ones have the same format versions.
"""

import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from nemo_rl.checkpoint.folder import record_checksum
from tests.releases import surface
from tests.support import jobs, tiny
from tests.support.data import write

SAVED_STEP, LAST_STEP = 2, 4
REWARD = "def score(completion_ids):\n    return [sum(ids) / 100 for ids in completion_ids]\n"
COMMON = [
    *("policy.model_name=model", "policy.optimizer.kwargs.lr=1e-2", "policy.scheduler.warmup_steps=4"),
    *("data.train.split_validation_size=2", "cluster.gpus_per_node=0"),
]
SFT = ["sft", "data.train.data_path=chats.jsonl", "policy.train_global_batch_size=3", "sft.val_period=2"]
GRPO = [
    *("grpo", "data.train.data_path=problems.jsonl", "env.reward=reward.py:score"),
    "grpo={num_prompts_per_step:2,num_generations_per_prompt:3,val_period:2}",
    "policy.generation.max_new_tokens=4",
]
RUNS = {
    "dtensor_sft": SFT,
    "megatron_lora_sft": [*SFT, "policy.megatron_cfg.enabled=true", "policy.lora.enabled=true", "policy.lora.dim=2"],
    "grpo_with_reference": [*GRPO, "loss_fn={reference_policy_kl_penalty:0.1,entropy_bonus:0.01}"],
    "dpo": ["dpo", "data.train.data_path=pairs.jsonl", "policy.train_global_batch_size=2", "dpo.val_period=2"],
}


def write_inputs(folder):
    tiny.save_model(folder / "model", "llama", hidden_size=16, intermediate_size=16, num_hidden_layers=1)
    problems = [{"question": f"what is {n} + {n}?", "answer": str(2 * n)} for n in range(10)]
    texts = [(row["question"], row["answer"], "and 1 more?", str(int(row["answer"]) + 1)) for row in problems]
    chats = [
        [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)] for turns in texts
    ]
    write(folder / "problems.jsonl", problems)
    write(folder / "chats.jsonl", [{"messages": messages} for messages in chats])
    write(folder / "pairs.jsonl", [{"prompt": t[0], "chosen": t[1], "rejected": t[3]} for t in texts])
    (folder / "reward.py").write_text(REWARD)


def make_relative(checkpoint):
    """The release stores the absolute path of the starting model."""
    record = json.loads((checkpoint / "checkpoint.json").read_text()) | {"starting_model": "model"}
    del record["checksum"]
    (checkpoint / "checkpoint.json").write_text(json.dumps(record | {"checksum": record_checksum(record)}))


def pin_run(name, scratch, target):
    """Store the run at its checkpoint. Return its arguments, and what the release makes of it."""
    algorithm, *settings = RUNS[name]
    arguments = [algorithm, *COMMON, *settings, f"logger.log_dir={name}"]

    def nemo_rl(*words):
        jobs.run(words, [str(Path(sys.executable).with_name("nemo-rl"))], scratch, XDG_CACHE_HOME=str(scratch))

    nemo_rl(*arguments, f"{algorithm}.max_num_steps={SAVED_STEP}")
    make_relative(scratch / name / f"checkpoints/step_{SAVED_STEP}")
    shutil.copytree(scratch / name, target / name)
    nemo_rl("export", name, f"{name}_export")
    nemo_rl(*(resume := [*arguments, f"{algorithm}.max_num_steps={LAST_STEP}"]))
    return {
        "resume": resume,
        "metrics": jobs.read_lines(scratch / name / "metrics.jsonl"),
        "exported_logits": surface.last_logits(scratch / f"{name}_export"),
    }


if __name__ == "__main__":
    subprocess.run(["git", "diff", "--exit-code", "HEAD", "--", "nemo_rl", "configs"], cwd=jobs.ROOT, check=True)
    commit = subprocess.check_output(["git", "rev-parse", "--short=7", "HEAD"], cwd=jobs.ROOT, text=True).strip()
    target = Path(__file__).with_name(commit)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary, "work")
        write_inputs(scratch)
        shutil.copytree(scratch, target)
        runs = {name: pin_run(name, scratch, target) for name in RUNS}
    (target / "runs.json").write_text(json.dumps(runs, indent=1) + "\n")
    (target / "surface.json").write_text(json.dumps(surface.describe(), indent=1) + "\n")
    for path in filter(Path.is_file, target.rglob("*")):
        assert temporary.encode() not in path.read_bytes(), f"{path} holds an absolute path"
