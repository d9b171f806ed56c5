"""The `nemo-rl compare` command: tables in the terminal, and one HTML page with curves and samples."""

from collections.abc import Sequence
from pathlib import Path

from nemo_rl.base.streams import printable
from nemo_rl.cli.compare import page, summary
from nemo_rl.cli.compare.labels import differing_keys
from nemo_rl.cli.compare.results import results_of
from nemo_rl.cli.compare.runs import open_runs
from nemo_rl.cli.compare.tables import print_tables
from nemo_rl.errors import UserError, first_line

# Every page that this command writes has this tag near its start. A file without the tag is never overwritten.
_GENERATOR_TAG = b'<meta name="generator" content="nemo-rl compare">'


def compare(names: Sequence[str], out: str) -> None:
    """Print the final metrics, differing keys and results of the runs at `names`, and write the page to `out`.

    Raises:
        UserError: A run cannot be read, or `out` cannot be written or is a file that this command did not write.
    """
    runs = open_runs(names)
    tables = summary.summary_tables(runs)
    results = results_of(runs)
    print_tables(tables, runs)
    if len(runs) > 1 and not differing_keys(runs):
        print("No keys differ.\n")
    results.print(runs)

    path = Path(out).expanduser()
    try:
        if _is_another_file(path):
            raise UserError(f"{printable(out)} exists and is not a page of this command. Give another with --out.")
        html = page.render(runs, tables, results)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(html, "utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {printable(out)} ({first_line(error)}). Give another with --out.") from error
    print(f"Curves and rollouts: {printable(out)}")


def _is_another_file(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return bool(start) and _GENERATOR_TAG not in start
