"""Finding and reading run folders for `nemo-rl compare`, including those of runs that are still going."""

import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nemo_rl.base.section import dotted
from nemo_rl.base.streams import warn
from nemo_rl.checkpoint.folder import RECORD, Checkpoint
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import MARKER, METRICS, ROLLOUTS, earlier_config, read_records

_EVALUATION_PREFIX = "eval_"  # of the name of an evaluation's folder
_KEYS_WITH_SETS = ("data.train", "data.validation")
# An evaluation stores the whole config of a training job, but reads only these keys.
_EVALUATION_KEYS = re.compile(
    r"(data|env|cluster)\..*|policy\.(model_name|precision|max_total_sequence_length|(tokenizer|generation)\..*)"
    r"|\w+\.(seed|max_val_samples|max_rollout_turns|num_(val_)?generations_per_prompt)"
)


@dataclass(frozen=True)
class Curve:
    """One metric of one run, at each step that logged it. A value that is not a finite number is NaN."""

    steps: NDArray[np.float64]  # ascending
    values: NDArray[np.float64]

    def finite_values(self) -> NDArray[np.float64]:
        """The values without the gaps."""
        return self.values[~np.isnan(self.values)]

    def final(self) -> float | None:
        """The last finite value, if there is any."""
        values = self.finite_values()
        return float(values[-1]) if len(values) else None


_NO_CURVE = Curve(np.empty(0), np.empty(0))


@dataclass(frozen=True)
class LoggedRun:
    """What a training run or an evaluation has logged so far."""

    name: str  # the end of its path, enough to tell it from the other runs
    folder: Path
    config: dict[str, Any]  # by dotted key; the keys of a named data set are like `data.train.math.weight`
    curves: dict[str, Curve]  # by metric
    last_step: int | None  # None until a step is logged
    is_evaluation: bool

    @property
    def sections(self) -> frozenset[str]:
        """The top-level keys of the config. Two runs of one algorithm have the same."""
        return frozenset(key.partition(".")[0] for key in self.config)

    @property
    def ranks_pairs(self) -> bool:
        """Whether the run trains on preference pairs, so that its accuracy is that of ranking them."""
        return "data.chosen_key" in self.config or bool(self.sections & {"dpo", "rm"})

    def set_prefixes(self) -> set[str]:
        """How the config keys of each named data set begin, such as `data.train.math.`."""
        lists = [key for key in _KEYS_WITH_SETS if isinstance(self.config.get(key), list)]
        return {f"{key}.{name}." for key in lists for name in self.config[key]}

    def curve(self, metric: str) -> Curve:
        """The metric's curve, which is empty if the run has not logged the metric."""
        return self.curves.get(metric, _NO_CURVE)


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
    return list(dict.fromkeys(metric for run in runs for metric in run.curves))


def split_by_meaning(runs: Sequence[LoggedRun], metric: str) -> dict[bool, list[Curve]]:
    """A curve of the metric for each run, under True if it is a pair accuracy, and otherwise under False.

    Ranking pairs and solving problems are both logged as `accuracy`, but do not belong in one chart or row. A run's
    curve is empty under the other key, and a key that no run has logged is left out.
    """
    is_accuracy = metric.endswith("/accuracy")
    split: dict[bool, list[Curve]] = {}
    for number, run in enumerate(runs):
        if metric in run.curves:
            split.setdefault(is_accuracy and run.ranks_pairs, [_NO_CURVE] * len(runs))[number] = run.curves[metric]
    return dict(sorted(split.items()))


def _find_runs(name: str) -> list[Path]:
    path = Path(name).expanduser()
    if (path / RECORD).exists():
        return [path]
    tops = [path] if (path / MARKER).exists() else path.glob("*/")
    folders = [folder for top in tops for folder in _runs_in(top)]
    if not folders:
        raise UserError(f"No run at {name}. Give a run's folder, or a folder of runs.")
    return sorted(folders, key=_numeric_order)


def _runs_in(folder: Path) -> Iterator[Path]:
    """The folder itself if it is a run's, and the evaluations and the jobs of sweeps that lie in it."""
    children = list(folder.glob(f"{_EVALUATION_PREFIX}*/"))
    if os.path.exists(folder / MARKER):  # unlike Path.exists, false for a folder that may not be read
        yield folder
    else:
        children += folder.glob("[0-9]*/")
    for child in children:
        yield from _runs_in(child)


def _numeric_order(folder: Path) -> list[str]:
    """A sort key that puts a sweep's job 2 before its job 10."""
    return [part.zfill(9) if part.isdigit() else part for part in folder.parts]


def _open_run(folder: Path, name: str) -> LoggedRun:
    if (folder / MARKER).exists():
        config = earlier_config(str(folder)) or {}
        try:
            curves = _as_curves(read_records(folder / METRICS, warn))
            is_evaluation = "decoding" in next(read_records(folder / ROLLOUTS), {})
        except OSError as error:
            raise UserError(f"Cannot read the logs in {folder} ({first_line(error)}).") from error
    else:  # a checkpoint counts as a run that has logged only the checkpoint's step
        record = Checkpoint.open(folder).record
        config = record.config
        curves = _as_curves([{"step": record.step, **record.metrics}])
        is_evaluation = False
    steps = curves.pop("step", _NO_CURVE).steps
    last_step = int(steps[-1]) if len(steps) else None
    keys = dict(_dotted_with_sets(config))
    return LoggedRun(
        name, folder, _used_by_evaluation(keys) if is_evaluation else keys, curves, last_step, is_evaluation
    )


def _used_by_evaluation(config: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that an evaluation reads. It reads `data.train` if that supplies validation rows or their settings."""
    training, validation = (config.get(key) for key in _KEYS_WITH_SETS)
    training_names = training if isinstance(training, list) else [config.get("data.train.name")]
    uses_training_sets = (
        not isinstance(validation, list)
        or any(name in validation for name in training_names)
        or any(value for key, value in config.items() if key.endswith(".split_validation_size"))
    )
    return {
        key: value
        for key, value in config.items()
        if _EVALUATION_KEYS.fullmatch(key) and (uses_training_sets or not key.startswith("data.train"))
    }


def _as_curves(rows: Iterable[Mapping[str, Any]]) -> dict[str, Curve]:
    """Turn the lines of metrics.jsonl into a curve for each of their keys, at 16 bytes for each value."""
    number_of_key = defaultdict[str, int](count().__next__)
    all_keys, all_steps, all_values = array("i"), array("d"), array("d")  # an entry for each value of each line
    for row in rows:
        try:
            all_values += array("d", list(row.values()))
        except (TypeError, OverflowError):
            all_values += array("d", map(_as_number, row.values()))
        all_keys.extend(map(number_of_key.__getitem__, row))
        all_steps += array("d", [row["step"]]) * len(row)

    order = np.lexsort((all_steps, all_keys))
    steps, values = np.array(all_steps)[order], np.array(all_values)[order]
    values[~np.isfinite(values)] = math.nan
    starts = np.searchsorted(np.array(all_keys)[order], range(len(number_of_key) + 1))
    spans = [slice(start, end) for start, end in pairwise(starts)]
    return {key: Curve(steps[span], values[span]) for key, span in zip(number_of_key, spans, strict=True)}


def _as_number(value: Any) -> float:
    try:
        return float(value) if isinstance(value, int | float) else math.nan
    except OverflowError:
        return math.nan


def _dotted_with_sets(config: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Flatten a config. A list of data sets gives the list of their names, and then the keys of each set."""
    for key, value in dotted(config):
        is_list = key in _KEYS_WITH_SETS and isinstance(value, list)
        if is_list and all(isinstance(entry, Mapping) and "name" in entry for entry in value):
            yield key, [entry["name"] for entry in value]
            for entry in value:
                settings = {name: setting for name, setting in entry.items() if name != "name"}
                yield from dotted(settings, f"{key}.{entry['name']}.")
        else:
            yield key, value
