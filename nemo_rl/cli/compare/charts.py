"""The geometry of the line charts of `nemo-rl compare`. page.html draws them as SVG."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

from nemo_rl.cli.compare.runs import Curve

MAX_POINTS = 400  # in one line
# The edges of the plotting area, within a picture of 400 by 200 pixels.
LEFT = 68
RIGHT = 384
TOP = 8
BOTTOM = 178


@dataclass(frozen=True)
class Chart:
    """One metric of all the runs, in pixels."""

    title: str
    lines: list[list[tuple[float, float]]]  # the points of each run; empty for a run that lacks the metric
    x_ticks: list[tuple[float, str]]  # positions and labels
    y_ticks: list[tuple[float, str]]


def chart(title: str, curves: Sequence[Curve]) -> Chart:
    """Lay out one curve for each run. At least one of the curves must have a point."""
    thinned_curves = [_thinned(curve) for curve in curves]
    values = [value for curve in thinned_curves for _, value in curve]
    last_step = max(step for curve in curves for step, _ in curve)
    step_ticks = _ticks(0, last_step, min_gap=1)
    value_ticks = _ticks(min(values), max(values), min_gap=max(map(abs, values)) * 1e-6 or 1)

    def to_x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / step_ticks[-1], 1)

    def to_y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (value - value_ticks[0]) / (value_ticks[-1] - value_ticks[0]), 1)

    return Chart(
        title=title,
        lines=[[(to_x(step), to_y(value)) for step, value in curve] for curve in thinned_curves],
        x_ticks=[(to_x(step), f"{step:,.0f}") for step in step_ticks],
        y_ticks=[(to_y(value), f"{value:.7g}") for value in value_ticks],
    )


def _thinned(curve: Curve) -> list[tuple[float, float]]:
    """Average consecutive points, so that at most MAX_POINTS remain."""
    points = []
    for window in batched(curve, len(curve) // MAX_POINTS + 1):
        steps, values = zip(*window, strict=True)
        points.append((fmean(steps), fmean(values)))
    return points


def _ticks(low: float, high: float, min_gap: float) -> list[float]:
    """Return at least two evenly spaced round numbers that enclose the range from `low` to `high`."""
    rough_gap = max((high - low) / 5, min_gap)
    power_of_ten = 10.0 ** math.floor(math.log10(rough_gap))
    gap = next(power_of_ten * factor for factor in (1, 2, 5, 10) if power_of_ten * factor >= rough_gap)
    first = math.floor(low / gap)
    last = max(math.ceil(high / gap), first + 1)
    return [multiple * gap for multiple in range(first, last + 1)]
