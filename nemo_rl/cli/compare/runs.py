"""Reading run folders for `nemo-rl compare`, including those of runs that are still going."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.base.streams import warn
from nemo_rl.checkpoint.folder import RECORD, Checkpoint
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import MARKER, METRICS, ROLLOUTS, earlier_config, read_records

ROLLOUTS_SHOWN = 8  # the most rollouts shown for each of a run's first, middle and last step
# These keys say where a run's files are, so they always differ between runs.
_LOCATION_KEYS = ("logger.log_dir", "logger.wandb.name", "checkpointing.checkpoint_dir")

type Curve = list[tuple[int, float]]  # steps and values
type Rollout = dict[str, Any]  # a line of rollouts.jsonl


@dataclass(frozen=True)
class LoggedRun:
    """What a run has logged so far."""

    name: str  # the end of its path, enough to tell it from the other runs
    folder: Path
    config: dict[str, Any]  # by dotted key
    metrics: list[dict[str, Any]]  # the lines of metrics.jsonl

    def curve(self, metric: str) -> Curve:
        """The metric's value at each step where it is a finite number."""
        values = ((row["step"], row.get(metric)) for row in self.metrics)
        return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]

    def final(self, metric: str) -> float | None:
        """The metric's last finite value, if it has any."""
        curve = self.curve(metric)
        return curve[-1][1] if curve else None

    def rollouts(self) -> dict[int, list[Rollout]]:
        """For the first, the middle and the last step: the best and the worst completion of some groups."""
        steps = [row["step"] for row in self.metrics if row["step"]] or [0]  # an evaluation has only step 0
        shown_steps = (steps[0], steps[len(steps) // 2], steps[-1])
        groups_by_step: dict[int, dict[Any, list[Rollout]]] = {step: {} for step in shown_steps}
        for rollout in _read_log(self.folder / ROLLOUTS):
            if rollout["step"] in groups_by_step:
                groups_by_step[rollout["step"]].setdefault(rollout.get("group"), []).append(rollout)

        shown = {}
        for step, groups in groups_by_step.items():
            extremes = [rollout for group in groups.values() for rollout in _best_and_worst(group)]
            if extremes:
                shown[step] = extremes[:ROLLOUTS_SHOWN]
        return shown


def open_runs(names: Sequence[str]) -> list[LoggedRun]:
    """Read the runs at these paths. Each is a run folder, a folder of runs and sweeps, or a single checkpoint.

    Raises:
        UserError: There is no run at a path, or a run cannot be read.
    """
    found = [Path(os.path.abspath(folder)) for name in names for folder in _find_runs(name)]
    folders = list(dict.fromkeys(found))
    # The folder of a sweep's job is named by a number alone, so the job's name includes the sweep's folder.
    named_folders = [folder.parent if folder.name.isdigit() else folder for folder in folders]
    root = os.path.commonpath([folder.parent for folder in named_folders])
    return [_open_run(folder, name=str(folder.relative_to(root))) for folder in folders]


def metric_names(runs: Sequence[LoggedRun]) -> list[str]:
    """Every metric that any of the runs has logged, in order of first appearance."""
    names: dict[str, Any] = {}
    for run in runs:
        for row in run.metrics:
            names |= row
    return [name for name in names if name != "step"]


def differing_keys(runs: Sequence[LoggedRun]) -> dict[str, list[str]]:
    """For each config key that differs between the runs, each run's value as text.

    A run takes no part in comparing the keys of a section that it lacks, as a GRPO run lacks `sft`.
    """
    sections_by_run = [{key.partition(".")[0] for key in run.config} for run in runs]
    table = {}
    for key in dict.fromkeys(key for run in runs for key in run.config):
        section = key.partition(".")[0]
        cells = [_value_as_text(run, key) for run in runs]
        compared = {cell for cell, sections in zip(cells, sections_by_run, strict=True) if section in sections}
        if len(compared) > 1 and key not in _LOCATION_KEYS:
            table[key] = cells
    return table


def _find_runs(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if (path / MARKER).exists() or (path / RECORD).exists():
        return [path]
    markers = [*path.glob(f"*/{MARKER}"), *path.glob(f"*/[0-9]*/{MARKER}")]  # runs, and the jobs of sweeps
    if not markers:
        raise UserError(f"No run at {name}. Give a run's folder, or a folder of runs.")
    return sorted((marker.parent for marker in markers), key=_numeric_order)


def _numeric_order(folder: Path) -> list[str]:
    """A sort key that puts a sweep's job 2 before its job 10."""
    return [part.zfill(9) if part.isdigit() else part for part in folder.parts]


def _open_run(folder: Path, name: str) -> LoggedRun:
    if (folder / MARKER).exists():
        config = earlier_config(str(folder)) or {}
        metrics = list(_read_log(folder / METRICS))
    else:  # a checkpoint counts as a run that has logged only the checkpoint's step
        record = Checkpoint.open(folder).record
        config = record.config
        metrics = [{"step": record.step, **record.metrics}]
    return LoggedRun(name, folder, dict(dotted(config)), metrics)


def _read_log(path: Path) -> Iterator[dict[str, Any]]:
    try:
        yield from read_records(path, warn)
    except OSError as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}).") from error


def _best_and_worst(group: list[Rollout]) -> list[Rollout]:
    """The group's rollouts with the highest and the lowest reward. A failed reward counts as the lowest."""
    best_first = sorted(group, key=lambda rollout: math.inf if rollout.get("reward") is None else -rollout["reward"])
    return [best_first[0], best_first[-1]] if len(group) > 1 else group


def _value_as_text(run: LoggedRun, key: str) -> str:
    return json.dumps(run.config[key], ensure_ascii=False, default=str) if key in run.config else ""
