"""Running the command line as a user would."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
SCRIPT = [sys.executable, str(ROOT / "examples" / "run_grpo.py")]
SFT_SCRIPT = [sys.executable, str(ROOT / "examples" / "run_sft.py")]
DEADLINE = 600

# For vLLM on a CPU. The system prompt fills a block of its prefix cache, and the reward varies in any group.
FEW_TOKENS = [
    "grpo={num_prompts_per_step:1,num_generations_per_prompt:3,val_period:0}",
    "policy.generation.max_new_tokens=3",
    f"data.system_prompt={'x' * 30}",
    "env.reward=tests.support.rewards:largest_id",
]


def tiny_job(model, folder, steps, algorithm="grpo"):
    """Overrides under which a tiny model learns to write digits."""
    folder.mkdir(exist_ok=True)
    return [
        f"policy.model_name={model}",
        f"logger.log_dir={folder / 'run'}",
        f"env.reward={ROOT / 'tests/support/rewards.py'}:digits",
        f"{algorithm}.max_num_steps={steps}",
        f"{algorithm}.max_val_samples=16",
        "policy.generation.max_new_tokens=6",
        "policy.optimizer.kwargs.lr=1e-2",
        "cluster.gpus_per_node=0",
    ]


def run(arguments, command=SCRIPT, cwd=None, status=0, typed=None, **environment):
    done = subprocess.run(
        [*command, *arguments],
        input=typed,
        capture_output=True,
        text=True,
        cwd=cwd,
        env=os.environ | environment,
        timeout=DEADLINE,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def status_with_no_reader(command, **environment):
    """The exit status of a command whose output goes into a closed pipe."""
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            command, stdout=pipe, stderr=pipe, cwd=ROOT, env=os.environ | environment, timeout=DEADLINE
        )
    return done.returncode


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]
