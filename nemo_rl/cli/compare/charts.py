"""The charts of the page: which there are, how they are grouped, and their data in the form that page.js reads."""

import base64
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl.cli.compare.runs import Curve, LoggedRun, metric_names, split_by_meaning
from nemo_rl.cli.compare.summary import MAIN_METRICS, all_custom_metrics, metric_label
from nemo_rl.tracking.set_metrics import MEASURES, PAIR_ACCURACY, set_names, set_of

_SAVED_BY_PACKING = "Tokens saved by packing (%)"


@dataclass(frozen=True)
class Chart:
    """One metric of all the runs."""

    title: str
    metric: str  # empty if the values are not logged, but computed from logged ones
    data_index: int  # in `Charts.data`


@dataclass(frozen=True)
class PackedCurves:
    """A curve for each run, as text. `unpack` in page.js is the inverse of `_pack`."""

    lengths: list[int]  # the number of points of each run
    value_bytes: int  # 4 for float32, or 8 for float64
    text: str


@dataclass(frozen=True)
class Charts:
    """All that the page plots."""

    overview: list[Chart]  # the main metrics and each validation set's result, which are in their groups too
    groups: dict[str, list[Chart]]  # every logged metric, by the heading of its group
    data: list[PackedCurves]


def charts_of(runs: Sequence[LoggedRun]) -> Charts:
    """Make a chart of every metric that any run has logged. The charts are grouped by data set, or else by prefix."""
    logged = metric_names(runs)
    data: list[PackedCurves] = []
    indices: dict[str, dict[bool, int]] = {metric: {} for metric in logged}  # in `data`, as `split_by_meaning` splits
    for metric in logged:
        for is_pair_accuracy, curves in split_by_meaning(runs, metric).items():
            indices[metric][is_pair_accuracy] = len(data)
            data.append(_pack(curves))

    overview = []
    for metric, title in _overview_titles(runs, logged).items():
        for is_pair_accuracy, index in indices.get(metric, {}).items():
            shown_title = title.replace("accuracy", PAIR_ACCURACY, 1) if is_pair_accuracy else title
            overview.append(Chart(shown_title, metric, index))
    savings = [_percent_saved_by_packing(run) for run in runs]
    if any(len(curve.steps) for curve in savings):
        overview.append(Chart(_SAVED_BY_PACKING, "", len(data)))
        data.append(_pack(savings))

    sets = {name: f"Data set {name}" for split in ("train", "validation") for name in set_names(logged, split)}
    groups: dict[str, list[Chart]] = {heading: [] for heading in ("train", "validation", *sets.values())}
    for metric in sorted(logged):
        prefix = metric.partition("/")[0] if "/" in metric else "other"
        set_name = set_of(metric, sets)
        heading = prefix if set_name is None else sets[set_name]
        for is_pair_accuracy, index in indices[metric].items():
            groups.setdefault(heading, []).append(Chart(metric_label(metric, is_pair_accuracy), metric, index))
    return Charts(overview, {heading: group for heading, group in groups.items() if group}, data)


def _overview_titles(runs: Sequence[LoggedRun], logged: Sequence[str]) -> dict[str, str]:
    """The titles of the overview, by metric. Each validation set's chart follows that of the overall metric."""
    titles_by_measure: dict[str, dict[str, str]] = {f"validation/{measure}": {} for measure in MEASURES}
    for run in runs:
        for name in set_names(run.curves, "validation"):
            if measure := next((each for each in MEASURES if f"validation/{name}/{each}" in run.curves), None):
                overall = f"validation/{measure}"
                titles_by_measure[overall][f"validation/{name}/{measure}"] = f"{MAIN_METRICS[overall]}: {name}"

    titles: dict[str, str] = {}
    for metric, title in MAIN_METRICS.items():
        titles |= {metric: title} | titles_by_measure.get(metric, {})
    return titles | {metric: metric for metric in all_custom_metrics(logged)}


def _percent_saved_by_packing(run: LoggedRun) -> Curve:
    """The percentage of each step's tokens that were not computed.

    It is negative if padding adds more tokens than are saved by sharing prefixes and by skipping tokens.
    """
    real, computed = run.curve("packing/real_tokens"), run.curve("packing/computed_tokens")
    steps, in_real, in_computed = np.intersect1d(real.steps, computed.steps, return_indices=True)
    real_tokens = np.where(real.values[in_real] > 0, real.values[in_real], np.nan)
    return Curve(steps, 100 - 100 * computed.values[in_computed] / real_tokens)


def _pack(curves: Sequence[Curve]) -> PackedCurves:
    """Compress every point of the curves: first the differences between the steps, as float64, and then the values.

    The first bytes of all numbers are stored together, then the second bytes, and so on, which compresses far better.
    """
    value_bytes = 4 if all(map(_fits_float32, curves)) else 8
    step_differences = np.diff(np.concatenate([curve.steps for curve in curves]), prepend=0).astype("<f8")
    values = np.concatenate([curve.values for curve in curves]).astype(f"<f{value_bytes}")
    compressor = zlib.compressobj(strategy=zlib.Z_RLE)
    compressed = b""
    for numbers in (step_differences, values):
        compressed += compressor.compress(numbers.view(np.uint8).reshape(-1, numbers.itemsize).T.tobytes())
    text = base64.b64encode(compressed + compressor.flush()).decode()
    return PackedCurves([len(curve.steps) for curve in curves], value_bytes, text)


def _fits_float32(curve: Curve) -> bool:
    """Whether float32, which halves the page, keeps seven digits of each value, each count, and the curve's shape."""
    values = curve.finite_values()
    if not len(values):
        return True
    with np.errstate(over="ignore"):
        errors = np.abs(values.astype(np.float32) - values)
        spread = np.ptp(values)
    allowed = np.where(values == np.round(values), 0, np.minimum(1e-7 * np.abs(values), 1e-4 * spread))
    return bool(np.all(errors <= allowed))
