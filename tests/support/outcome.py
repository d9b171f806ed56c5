"""Comparing runs bit for bit."""

from safetensors.torch import load_file

from tests.support.jobs import read_lines


def outcome(folder):
    """What no fault may change in a run: its metrics but for times, its rollouts, and its last state."""
    rows = read_lines(folder / "metrics.jsonl")
    metrics = [{name: value for name, value in row.items() if not name.startswith(("timing", "perf"))} for row in rows]
    files = (folder / "checkpoints" / f"step_{rows[-1]['step']}" / "state").glob("*.safetensors")
    state = {name: tensor for file in files for name, tensor in load_file(file).items()}
    assert state
    samples = read_lines(folder / "rollouts.jsonl") if "train/reward" in rows[-1] else []
    return metrics, samples, {name: tensor.tolist() for name, tensor in state.items()}
