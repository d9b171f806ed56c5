"""Reading the metrics of named data sets, such as `validation/math/accuracy`, for the terminal and for `compare`."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from nemo_rl.data.config import RESERVED_SET_NAMES
from nemo_rl.tracking.folder import finite
from nemo_rl.tracking.metrics import custom_metrics

# The metrics that can stand for a validation, with their labels. The first that a validation has is chosen.
MEASURES = {"accuracy": "accuracy", "val_loss": "loss", "loss": "loss", "reward": "reward"}
PAIR_ACCURACY = "pair accuracy"  # what the accuracy of DPO and RM is called beside that of solving problems
# NAME is a data set if one of these is logged as `train/NAME/...` or as `validation/NAME/...`.
_SIGNS_OF_A_SET = {"train": ("prompts",), "validation": ("problems", *MEASURES)}


@dataclass(frozen=True)
class ValidationResult:
    """The one number that stands for a validation, or for one of its sets."""

    label: str  # "accuracy", "pair accuracy", "loss" or "reward"
    value: float
    stderr: float | None
    is_percentage: bool

    def __str__(self) -> str:
        """Such as `61.2% ± 3.0`, `1.280 ± 0.041` or `loss 0.693`. An accuracy has no label."""
        return self.number() if self.label == "accuracy" else f"{self.label} {self.number()}"

    def number(self) -> str:
        """The value and its standard error, without the label."""
        return format_estimate(self.value, self.stderr, self.is_percentage, decimals=3)


def format_estimate(value: float, stderr: float | None, is_percentage: bool, decimals: int) -> str:
    """Format a value and its standard error, if it has one. A percentage has one decimal, as in `61.2% ± 3.0`."""
    if is_percentage:
        return f"{value:.1%}" + ("" if stderr is None else f" ± {100 * stderr:.1f}")
    return f"{value:.{decimals}f}" + ("" if stderr is None else f" ± {stderr:.{decimals}f}")


def validation_result(metrics: Mapping[str, Any], set_name: str | None = None) -> ValidationResult | None:
    """The result of one validation set in a step's metrics, or by default the overall result. None if there is none."""
    prefix = "validation/" if set_name is None else f"validation/{set_name}/"
    for measure, label in MEASURES.items():
        value = finite(metrics.get(prefix + measure))
        if value is not None:
            is_binary = measure == "accuracy" and metrics.get(f"{prefix}accuracy_is_binary", 0 <= value <= 1)
            return ValidationResult(label, value, finite(metrics.get(f"{prefix}{measure}_stderr")), bool(is_binary))
    return None


def set_names(metric_names: Iterable[str], split: str) -> list[str]:
    """The data sets that have metrics of `split`, which is "train" or "validation", in order of appearance."""
    names = {}
    for metric in metric_names:
        parts = metric.split("/")
        is_sign_of_a_set = len(parts) == 3 and parts[0] == split and parts[2] in _SIGNS_OF_A_SET[split]
        if is_sign_of_a_set and parts[1] not in RESERVED_SET_NAMES:
            names[parts[1]] = True
    return list(names)


def set_of(metric: str, sets: Collection[str]) -> str | None:
    """Which of the data sets a metric belongs to, if any."""
    parts = metric.split("/")
    return parts[1] if len(parts) > 2 and parts[0] in _SIGNS_OF_A_SET and parts[1] in sets else None


def overall_custom_metrics(metric_names: Collection[str], split: str) -> list[str]:
    """The custom metrics of `split` that belong to no data set."""
    sets = set(set_names(metric_names, split))
    return [metric for metric in custom_metrics(metric_names, split) if set_of(metric, sets) is None]
