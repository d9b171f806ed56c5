"""The geometry of the page's charts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean

from nemo_rl.cli.compare.runs import Curve

MAX_POINTS = 400
LEFT, RIGHT, TOP, BOTTOM = 68, 384, 8, 178  # of the plot, within a picture of 400 by 200


@dataclass(frozen=True)
class Chart:
    title: str
    lines: list[list[tuple[float, float]]]  # one for each run, empty where it lacks the metric
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def chart(title: str, curves: Sequence[Curve]) -> Chart:
    """At least one curve has a point. A long one is averaged over runs of steps."""
    thinned = [
        [(fmean(x for x, _ in run), fmean(y for _, y in run)) for run in batched(curve, len(curve) // MAX_POINTS + 1)]
        for curve in curves
    ]
    values = [y for curve in thinned for _, y in curve]
    xs = _ticks(0, max(step for curve in curves for step, _ in curve), least_gap=1)
    ys = _ticks(min(values), max(values), least_gap=max(map(abs, values)) * 1e-6 or 1)

    def across(x: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * x / xs[-1], 1)

    def down(y: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * (y - ys[0]) / (ys[-1] - ys[0]), 1)

    lines = [[(across(x), down(y)) for x, y in curve] for curve in thinned]
    return Chart(title, lines, [(across(x), f"{x:,.0f}") for x in xs], [(down(y), f"{y:.7g}") for y in ys])


def _ticks(low: float, high: float, least_gap: float) -> list[float]:
    """At least two round values that enclose the range."""
    rough = max((high - low) / 5, least_gap)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    first = math.floor(low / gap)
    return [number * gap for number in range(first, max(math.ceil(high / gap), first + 1) + 1)]
