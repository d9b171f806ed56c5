"""The tables of models by validation sets, which `nemo-rl eval` prints and `nemo-rl compare` shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from nemo_rl.cli.compare.runs import LoggedRun, open_runs
from nemo_rl.cli.compare.tables import Table, print_tables
from nemo_rl.tracking.set_metrics import MEASURES, PAIR_ACCURACY, ValidationResult, set_names, validation_result

_NO_RESULT = "-"


@dataclass(frozen=True)
class Results:
    """The last validation of each run. Runs share a table if they have the same measure and a set in common."""

    tables: list[Table]  # with a row for each run, and a column for each validation set
    note: str  # how to read the cells

    def print(self, runs: Sequence[LoggedRun]) -> None:
        """Print the tables and the note."""
        print_tables(self.tables, runs)
        if self.note:
            print(f"{self.note}\n", flush=True)


@dataclass(frozen=True)
class _Validation:
    """One run's last validation."""

    step: float
    measure: str  # the label of the overall result
    results: dict[str | None, ValidationResult | None]  # by set, and under None the overall result

    def sets(self) -> list[str | None]:
        """The names of the sets. None stands for a single set without a name."""
        return [name for name in self.results if name is not None] or [None]


def print_results(folders: Sequence[Path]) -> None:
    """Print the results of the evaluations or runs in `folders`, by validation sets. Without any, print nothing.

    Raises:
        UserError: A folder holds no run, or cannot be read.
    """
    if folders:
        runs = open_runs([str(folder) for folder in folders])
        results_of(runs).print(runs)


def results_of(runs: Sequence[LoggedRun]) -> Results:
    """Tabulate each run's last validation. A run without a result is in no table."""
    validations = {number: found for number, run in enumerate(runs) if (found := _validation(run))}
    tables = [_table(runs, {number: validations[number] for number in group}) for group in _groups(validations)]
    results = [result for validation in validations.values() for result in validation.results.values() if result]
    notes = []
    if any(result.stderr is not None for result in results):
        notes.append("± is one standard error.")
    if any(result.label == PAIR_ACCURACY for result in results):
        notes.append("Pair accuracy is how often the chosen response ranks above the rejected one.")
    return Results(tables, "\n".join(notes))


def _groups(validations: Mapping[int, _Validation]) -> list[list[int]]:
    """The numbers of the runs of each table."""
    measured = {number: {(each.measure, name) for name in each.sets()} for number, each in validations.items()}
    groups: list[list[int]] = []
    for number in validations:
        joined = [group for group in groups if any(measured[number] & measured[other] for other in group)]
        groups = [group for group in groups if group not in joined]
        groups.append(sorted([number, *(other for group in joined for other in group)]))
    return sorted(groups)


def _table(runs: Sequence[LoggedRun], validations: Mapping[int, _Validation]) -> Table:
    measure = next(iter(validations.values())).measure
    sets = list(dict.fromkeys(name for validation in validations.values() for name in validation.sets()))
    fields = []
    if not all(runs[number].is_evaluation for number in validations):
        steps = [
            _NO_RESULT if runs[number].is_evaluation else f"{each.step:,.0f}" for number, each in validations.items()
        ]
        fields.append(("step", steps))
    for name in sets if len(sets) == 1 else [*sets, None]:  # a single set's result is the overall result
        cells = [_cell(validation.results.get(name), measure) for validation in validations.values()]
        fields.append((name or ("validation" if len(sets) == 1 else "overall"), cells))
    return Table(f"Results: {measure}", list(validations), fields, runs_are_rows=True)


def _cell(result: ValidationResult | None, measure: str) -> str:
    if result is None:
        return _NO_RESULT
    return result.number() if result.label == measure else f"{result.label} {result.number()}"


def _validation(run: LoggedRun) -> _Validation | None:
    metrics = _last_validation(run)
    results: dict[str | None, ValidationResult | None] = {}
    for name in (None, *set_names(metrics, "validation")):
        result = validation_result(metrics, name)
        if result and result.label == "accuracy" and run.ranks_pairs:
            result = replace(result, label=PAIR_ACCURACY)
        results[name] = result
    first = next(filter(None, results.values()), None)
    return _Validation(metrics["step"], first.label, results) if first else None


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
