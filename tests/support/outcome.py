"""Comparing runs bit for bit."""

from safetensors.torch import load_file

from tests.support.jobs import read_lines


def outcome(folder):
    """What no fault may change in a run: its metrics but for times, its rollouts, and its models' last state."""
    rows = read_lines(folder / "metrics.jsonl")
    metrics = [{name: value for name, value in row.items() if not name.startswith(("timing", "perf"))} for row in rows]
    checkpoint, state = folder / "checkpoints" / f"step_{rows[-1]['step']}", {}
    for file in checkpoint.glob("**/state/*.safetensors"):
        model = "" if file.parents[1] == checkpoint else f"{file.parents[1].name}: "
        state |= {model + name: tensor for name, tensor in load_file(file).items()}
    assert state
    samples = read_lines(folder / "rollouts.jsonl") if "train/reward" in rows[-1] else []
    return metrics, samples, {name: tensor.tolist() for name, tensor in state.items()}
