"""Comparing runs bit for bit."""

import warnings

import torch
from torch.distributed.checkpoint import FileSystemReader, load

from tests.support.jobs import read_lines


def outcome(folder):
    """What no fault may change in a GRPO run: its metrics but for times, its rollouts, and its last state."""
    rows = read_lines(folder / "metrics.jsonl")
    metrics = [{name: value for name, value in row.items() if not name.startswith(("timing", "perf"))} for row in rows]
    state, reader = {}, FileSystemReader(folder / "checkpoints" / f"step_{rows[-1]['step']}" / "state")
    for name, entry in reader.read_metadata().state_dict_metadata.items():
        if hasattr(entry, "size"):
            state[name] = torch.empty(entry.size, dtype=entry.properties.dtype)
    with warnings.catch_warnings(action="ignore"):
        load(state, storage_reader=reader, no_dist=True)
    return metrics, read_lines(folder / "rollouts.jsonl"), {name: tensor.tolist() for name, tensor in state.items()}
