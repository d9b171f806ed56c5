"""A table about some of the compared runs, which the terminal and the page both show."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.cli.compare.labels import label_parts
from nemo_rl.cli.compare.runs import LoggedRun
from nemo_rl.cli.compare.text_table import print_table


@dataclass(frozen=True)
class Table:
    """Some fields, such as metrics or config keys, of some runs."""

    title: str
    run_numbers: list[int]  # the runs' positions among all the compared runs
    fields: list[tuple[str, list[str]]]  # each field's name, and its cell for each run
    runs_are_rows: bool

    def cells_by_run(self) -> list[tuple[int, list[str]]]:
        """Each run's number, and its cell in each field."""
        return [(number, [cells[n] for _, cells in self.fields]) for n, number in enumerate(self.run_numbers)]


def print_tables(tables: Sequence[Table], runs: Sequence[LoggedRun]) -> None:
    """Print tables about `runs`, which are all the compared runs."""
    parts = label_parts(runs)
    for table in tables:
        if table.runs_are_rows:
            rows = [(" ".join(parts[number]), cells) for number, cells in table.cells_by_run()]
            print_table(table.title, [_heading_lines(name, runs) for name, _ in table.fields], rows)
        else:
            names = {number: runs[number].name for number in table.run_numbers}
            headings = [[*(part for part in parts[n] if part != name), name] for n, name in names.items()]
            print_table(table.title, headings, table.fields)


def _heading_lines(field: str, runs: Sequence[LoggedRun]) -> list[str]:
    """A config key is broken before its last part, to keep its column narrow."""
    section, dot, name = field.rpartition(".")
    return [section + dot, name] if dot and any(field in run.config for run in runs) else [field]
