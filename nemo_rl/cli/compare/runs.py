"""Reading run folders, also those of runs that are still going."""

import json
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.base.streams import warn
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import MARKER, METRICS, ROLLOUTS, earlier_config, read_records

ROLLOUTS_SHOWN = 8  # for each of a run's first, middle and last step
# They say where a run's files are, and so always differ.
_PLACES = ("logger.log_dir", "logger.wandb.name", "checkpointing.checkpoint_dir")

type Curve = list[tuple[int, float]]


@dataclass(frozen=True)
class Recorded:
    name: str
    folder: Path
    config: dict[str, Any]  # by dotted key
    metrics: list[dict[str, Any]]

    def curve(self, metric: str) -> Curve:
        values = ((row["step"], row.get(metric)) for row in self.metrics)
        return [(step, value) for step, value in values if isinstance(value, int | float) and math.isfinite(value)]

    def final(self, metric: str) -> float | None:
        return curve[-1][1] if (curve := self.curve(metric)) else None

    def rollouts(self) -> dict[int, list[dict[str, Any]]]:
        """By step: the best and the worst completion of some groups."""
        steps = [row["step"] for row in self.metrics if row["step"]] or [0]
        groups: dict[int, dict[Any, list[dict[str, Any]]]] = {steps[n]: {} for n in (0, len(steps) // 2, -1)}
        for row in _records(self.folder / ROLLOUTS):
            if row["step"] in groups:
                groups[row["step"]].setdefault(row.get("group"), []).append(row)

        def extremes(group: list[dict[str, Any]]) -> list[dict[str, Any]]:
            ranked = sorted(group, key=lambda row: math.inf if row.get("reward") is None else -row["reward"])
            return ranked[:: max(1, len(ranked) - 1)]

        shown = {step: [row for group in own.values() for row in extremes(group)] for step, own in groups.items()}
        return {step: rows[:ROLLOUTS_SHOWN] for step, rows in shown.items() if rows}


def open_runs(names: Sequence[str]) -> list[Recorded]:
    """A folder that is no run stands for the runs and sweeps in it."""
    folders = list(dict.fromkeys(Path(os.path.abspath(folder)) for name in names for folder in _folders(name)))
    # A job of a sweep is a number, and goes by the sweep's name too.
    root = os.path.commonpath([(folder.parent if folder.name.isdigit() else folder).parent for folder in folders])
    return [
        Recorded(
            str(folder.relative_to(root)),
            folder,
            dict(dotted(earlier_config(str(folder)) or {})),
            list(_records(folder / METRICS)),
        )
        for folder in folders
    ]


def differing_keys(runs: Sequence[Recorded]) -> dict[str, list[str]]:
    """Each run's value as text. A section that a run lacks, such as SFT's in a GRPO run, is not compared with it."""
    sections = [{key.partition(".")[0] for key in run.config} for run in runs]
    table = {}
    for key in dict.fromkeys(key for run in runs for key in run.config):
        cells = [json.dumps(r.config[key], ensure_ascii=False, default=str) if key in r.config else "" for r in runs]
        compared = {cell for cell, own in zip(cells, sections, strict=True) if key.partition(".")[0] in own}
        if len(compared) > 1 and key not in _PLACES:
            table[key] = cells
    return table


def _folders(name: str) -> list[Path]:
    path = Path(name).expanduser()
    markers = [*path.glob(MARKER)] or [*path.glob(f"*/{MARKER}"), *path.glob(f"*/[0-9]*/{MARKER}")]
    found = [marker.parent for marker in markers]
    if not found:
        raise UserError(f"No run at {name}. Give a run's folder, or a folder of runs.")
    return sorted(found, key=lambda folder: [part.zfill(9) if part.isdigit() else part for part in folder.parts])


def _records(path: Path) -> Iterator[dict[str, Any]]:
    try:
        yield from read_records(path, warn)
    except OSError as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}).") from error
