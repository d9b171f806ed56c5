"""Kill the second node of a cluster while a tiny GRPO job has agents on it, and compare with an unbroken run.

uv run python -m tests.soak.lost_node
"""

import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import ray
from ray.util import placement_group

from tests.support import jobs, tool_model
from tests.support.cluster import find_raylets, joined, kill_node, two_nodes
from tests.support.data import write
from tests.support.outcome import outcome
from tests.support.waiting import until

STEPS, KILLED_STEP, PROMPTS, GROUP_SIZE = 6, 3, 4, 4
EPISODES = PROMPTS * GROUP_SIZE  # of a step


def start(root, name):
    command = [Path(sys.executable).with_name("nemo-rl"), "grpo", f"policy.model_name={root / 'model'}"]
    command += [f"data.train.data_path={root / 'rows.jsonl'}", "data.shuffle=false", f"logger.log_dir={root / name}"]
    command += ["env.agent=tests.support.gated_agent:agent", "policy.generation.max_new_tokens=8"]
    command += [f"grpo.max_num_steps={STEPS}", f"grpo.num_prompts_per_step={PROMPTS}"]
    command += [f"grpo.num_generations_per_prompt={GROUP_SIZE}"]
    command += ["policy.optimizer.kwargs.lr=1e-5", "cluster.gpus_per_node=0", "env.on_other_nodes=true"]
    with (root / f"{name}.log").open("w") as log:
        return subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, cwd=jobs.ROOT)


def occupy_the_other_node():
    """Take its only CPU, so that a run's workers go to the driver's node. Episodes need no reservation."""
    (other,) = {node["NodeID"] for node in ray.nodes()} - {ray.get_runtime_context().get_node_id()}
    ray.get(placement_group([{"CPU": 1}], bundle_label_selector=[{"ray.io/node-id": other}]).ready())


def main():
    root = Path(tempfile.mkdtemp(prefix="lost_node_"))
    print(f"The logs are in {root}.", flush=True)
    tool_model.save_model(root / "model")
    gate = root / "gate"
    gate.mkdir()
    rows = [
        {"prompt": f"task {number}", "gate": str(gate), "waits": number // PROMPTS + 1 == KILLED_STEP}
        for number in range(STEPS * PROMPTS)
    ]
    write(root / "rows.jsonl", rows)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(16)
    with two_nodes(root) as nodes, joined(nodes):
        ray.init(nodes["address"])
        _, doomed = find_raylets()
        occupy_the_other_node()

        (gate / "open").touch()
        assert start(root, "unbroken").wait(jobs.DEADLINE) == 0
        for file in gate.iterdir():
            file.unlink()

        driver = start(root, "broken")
        until(lambda: len(list(gate.glob("*.here"))) == EPISODES or driver.poll() is not None, jobs.DEADLINE)
        lost = len(list(gate.glob(f"{doomed.pid}-*.here")))
        kill_node(doomed)
        (gate / "open").touch()
        assert driver.wait(jobs.DEADLINE) == 0

    repeated = len(list(gate.glob("*.here"))) - EPISODES
    print(f"{lost} of {EPISODES} episodes were on the killed node, and {repeated} started again.")
    # Not the metrics: the last digits of a sampled token's logprob depend on which requests arrive together.
    parts = zip(("rollouts", "weights"), outcome(root / "unbroken")[1:], outcome(root / "broken")[1:], strict=True)
    differing = [name for name, expected, found in parts if expected != found]
    print("What differs from the unbroken run:", ", ".join(differing) or "nothing")
    sys.exit(bool(differing) or not lost or repeated != lost)


if __name__ == "__main__":
    main()
