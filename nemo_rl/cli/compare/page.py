"""The page of `nemo-rl compare`: page.html, filled in, with page.css, page.js and plotly.js inside it."""

import base64
import hashlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nemo_rl.base.streams import printable
from nemo_rl.cli.compare.charts import charts_of
from nemo_rl.cli.compare.labels import labels
from nemo_rl.cli.compare.results import Results
from nemo_rl.cli.compare.runs import LoggedRun
from nemo_rl.cli.compare.samples import ShownSample, shown_samples
from nemo_rl.cli.compare.summary import seconds_per_phase
from nemo_rl.cli.compare.tables import Table
from nemo_rl.cli.compare.thumbnails import Thumbnail
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import ROLLOUTS, VALIDATION

_FOLDER = Path(__file__).parent


def render(runs: Sequence[LoggedRun], tables: Sequence[Table], results: Results) -> str:
    """Return the whole page, which loads nothing else.

    Raises:
        UserError: plotly is not installed, or a log of samples cannot be read.
    """
    scripts = [_plotly_js(), (_FOLDER / "page.js").read_text("utf-8")]
    phases = seconds_per_phase(runs)
    samples = [_samples_by_heading(run) for run in runs]
    environment = Environment(loader=FileSystemLoader(_FOLDER), autoescape=True, undefined=StrictUndefined)
    environment.filters["text"] = partial(printable, keep="\n\t")
    return environment.get_template("page.html").render(
        runs=runs,
        labels=labels(runs),
        results=results,
        tables=tables,
        charts=charts_of(runs),
        last_step=max(run.last_step or 0 for run in runs),
        phases=phases,
        longest_step=max((sum(seconds.values()) for seconds in phases.values()), default=0) or 1,
        samples=samples,
        thumbnails=_distinct_thumbnails(samples),
        scripts=scripts,
        # The page's Content-Security-Policy lets only these scripts run.
        script_hashes=[base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts],
    )


def _samples_by_heading(run: LoggedRun) -> dict[str, list[ShownSample]]:
    tables = {}
    for step, samples in shown_samples(run.folder / ROLLOUTS).items():
        tables["Evaluation" if run.is_evaluation else f"Training, step {step:,}"] = samples
    for step, samples in shown_samples(run.folder / VALIDATION).items():
        tables[f"Validation, step {step:,}"] = samples
    return tables


def _distinct_thumbnails(samples: Sequence[dict[str, list[ShownSample]]]) -> list[Thumbnail]:
    cells = [cell for tables in samples for rows in tables.values() for row in rows for cell in row.cells]
    return list({piece.css_class: piece for cell in cells for piece in cell if isinstance(piece, Thumbnail)}.values())


def _plotly_js() -> str:
    """The copy of plotly.js that the Python package ships."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError as error:
        raise UserError(f"The page needs the package plotly ({first_line(error)}). Install it.") from error
    return str(get_plotlyjs())
