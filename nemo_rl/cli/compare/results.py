"""The table of models by validation sets, which `nemo-rl eval` prints and `nemo-rl compare` shows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.cli.compare.labels import labels
from nemo_rl.cli.compare.runs import LoggedRun, open_runs
from nemo_rl.cli.compare.text_table import print_table
from nemo_rl.tracking.set_metrics import MEASURES, set_names, validation_result

_NO_RESULT = "-"


@dataclass(frozen=True)
class ResultsTable:
    """The last validation of each run: a row for each run, and a column for each validation set."""

    headings: list[str]
    rows: list[list[str]]
    note: str  # how to read the cells

    def print(self, row_labels: Sequence[str]) -> None:
        """Print the table, with a label for each row."""
        print_table("Results", [[heading] for heading in self.headings], list(zip(row_labels, self.rows, strict=True)))
        if self.note:
            print(f"{self.note}\n", flush=True)


def print_results(folders: Sequence[Path]) -> None:
    """Print one table of the evaluations or runs in `folders`, by validation sets. Without a result, print nothing.

    Raises:
        UserError: A folder holds no run, or cannot be read.
    """
    runs = open_runs([str(folder) for folder in folders]) if folders else []
    if table := results_table(runs):
        table.print(labels(runs))


def results_table(runs: Sequence[LoggedRun]) -> ResultsTable | None:
    """Tabulate each run's last validation. Returns None if no run has a result."""
    validations = [_last_validation(run) for run in runs]
    sets_by_run = [set_names(metrics, "validation") for metrics in validations]
    sets = list(dict.fromkeys(name for names in sets_by_run for name in names))
    has_unnamed_set = any(metrics and not names for metrics, names in zip(validations, sets_by_run, strict=True))
    # None stands for the overall result, which a single set would only repeat.
    columns: list[str | None] = [*sets] if len(sets) == 1 and not has_unnamed_set else [*sets, None]
    results = [[validation_result(metrics, column) for column in columns] for metrics in validations]
    present = [result for row in results for result in row if result]
    if not present:
        return None

    headings = [column or ("overall" if sets else "validation") for column in columns]
    rows = [[str(result or _NO_RESULT) for result in row] for row in results]
    if not all(run.is_evaluation for run in runs):
        headings.insert(0, "step")
        for row, run, metrics in zip(rows, runs, validations, strict=True):
            row.insert(0, "eval" if run.is_evaluation else f"{metrics['step']:,.0f}" if metrics else _NO_RESULT)

    notes = []
    if any(result.label == "accuracy" for result in present):
        all_accuracies = all(result.label == "accuracy" for result in present)
        notes.append("The results are accuracies." if all_accuracies else "A result without a label is an accuracy.")
    if any(result.stderr is not None for result in present):
        notes.append("± is one standard error.")
    return ResultsTable(headings, rows, " ".join(notes))


def _last_validation(run: LoggedRun) -> dict[str, float]:
    """The `step` and the validation metrics of the last step with a result. Empty if the run has not validated."""
    curves = {metric: curve for metric, curve in run.curves.items() if metric.startswith("validation/")}
    last_steps = [float(curve.steps[-1]) for metric, curve in curves.items() if metric.rpartition("/")[2] in MEASURES]
    if not last_steps:
        return {}
    metrics = {"step": max(last_steps)}
    for metric, curve in curves.items():
        for value in curve.values[curve.steps == metrics["step"]]:
            metrics[metric] = float(value)
    return metrics
