"""The `nemo-rl compare` command: tables in the terminal, and one HTML page with curves and rollouts.

It knows no algorithm. It shows the main standard metrics, and all custom metrics, that the runs have logged.
"""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nemo_rl.base.streams import printable
from nemo_rl.chat.messages import REASONING_FIELDS
from nemo_rl.cli.compare import charts
from nemo_rl.cli.compare.runs import Curve, LoggedRun, Rollout, differing_keys, metric_names, open_runs
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.metrics import STEP_TIME, TIMING_PREFIX, TOKENS_PER_SECOND, custom_metrics
from nemo_rl.tracking.samples import shorten

type Table = dict[str, list[str]]  # by the label of a row, a cell for each run

# Every page that this command writes has this tag. A file without the tag is never overwritten.
_GENERATOR_TAG = b'<meta name="generator" content="nemo-rl compare">'
_CHART_TITLES = {
    "train/reward": "Reward",
    "validation/accuracy": "Validation accuracy",
    "validation/reward": "Validation reward",
    "train/turns_per_sample": "Turns an episode",
    "train/loss": "Loss",
    "validation/val_loss": "Validation loss",
    "validation/loss": "Validation loss",
    "train/accuracy": "Training accuracy",
    "train/token_mult_prob_error": "Generator drift (1 is none)",
    STEP_TIME: "Seconds a step",
}
# The labels of the standard phases of a step. Any other phase is labelled with its name.
_PHASE_LABELS = {
    "generation": "generation",
    "reward_calculation": "reward",
    "policy_and_reference_logprobs": "logprobs",
    "teacher_logprobs": "teacher",
    "policy_training": "training",
    "refit": "refit",
    "checkpointing": "checkpoints",
}
# These timings overlap the phases, so the bars of time per phase leave them out.
_OVERLAPPING_TIMINGS = ("total_step_time", "waiting_for_rollouts", "waiting_for_oldest", "generator_idle")
_MAX_COLUMN_WIDTH = 60  # in the terminal; a longer cell pushes the rest of its row to the right


def compare(names: Sequence[str], out: str) -> None:
    """Print the final metrics and the differing config keys of the runs at `names`, and write the page to `out`.

    Raises:
        UserError: A run cannot be read, or `out` cannot be written or is a file that this command did not write.
    """
    runs = open_runs(names)
    final_metrics = _final_metrics(runs)
    keys = differing_keys(runs)
    _print_table("Final metrics", runs, final_metrics)
    if keys:
        _print_table("Keys that differ", runs, keys)
    elif len(runs) > 1:
        print("No keys differ.\n")
    path = Path(out).expanduser()
    try:
        existing = path.read_bytes() if path.is_file() else b""
        if existing and _GENERATOR_TAG not in existing:
            raise UserError(f"{printable(out)} exists and is not a page of this command. Give another with --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(_render_page(runs, final_metrics, keys), "utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {printable(out)} ({first_line(error)}). Give another with --out.") from error
    print(f"Curves and rollouts: {printable(out)}")


def _final_metrics(runs: Sequence[LoggedRun]) -> Table:
    """The last value of each metric that is shown, and the totals of the counts of failures."""
    table = {"step": [f"{run.metrics[-1]['step']:,}" if run.metrics else "none yet" for run in runs]}
    logged = metric_names(runs)
    breakdowns = [name for name in logged if name.startswith(("train/rewards/", "validation/pass@"))]
    for metric in (*_CHART_TITLES, *breakdowns, *_all_custom_metrics(logged), TOKENS_PER_SECOND):
        values = [run.final(metric) for run in runs]
        if any(value is not None for value in values):
            table[metric] = ["" if value is None else _format_number(value) for value in values]
    for metric in ("train/reward_failures", "validation/reward_failures", "train/tool_failures"):
        totals = [sum(count for _, count in run.curve(metric)) for run in runs]
        if any(totals):
            table[f"{metric}, in all"] = [_format_number(total) for total in totals]
    return table


def _all_custom_metrics(names: Sequence[str]) -> list[str]:
    return custom_metrics(names, "train") + custom_metrics(names, "validation")


def _format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _print_table(title: str, runs: Sequence[LoggedRun], table: Table) -> None:
    rows = [[title, *(run.name for run in runs)]]
    rows += [[f"  {label}", *cells] for label, cells in table.items()]
    rows = [list(map(printable, row)) for row in rows]
    widths = [min(_MAX_COLUMN_WIDTH, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()


def _render_page(runs: Sequence[LoggedRun], final_metrics: Table, keys: Table) -> str:
    logged = metric_names(runs)
    main_charts = _charts(runs, _CHART_TITLES | {name: name for name in _all_custom_metrics(logged)})
    savings = [_percent_saved_by_packing(run) for run in runs]
    if any(savings):
        main_charts.append(charts.chart("Tokens saved by packing (%)", savings))
    charted = {*_CHART_TITLES, *_all_custom_metrics(logged)}
    others = [name for name in logged if name.startswith(("train/", "validation/")) and name not in charted]
    phases = _seconds_per_phase(runs, logged)

    loader = FileSystemLoader(Path(__file__).parent)
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    environment.filters |= {
        "text": _as_text,
        "reward_details": _reward_details,
        "conversation": _conversation,
        "data_row": _data_row,
    }
    return environment.get_template("page.html").render(
        runs=runs,
        final_metrics=final_metrics,
        keys=keys,
        main_charts=main_charts,
        other_charts=_charts(runs, {name: name for name in others}),
        plot=charts,
        phases=phases,
        longest_step=max(sum(seconds.values()) for seconds in phases) or 1,
    )


def _charts(runs: Sequence[LoggedRun], title_by_metric: Mapping[str, str]) -> list[charts.Chart]:
    """A chart for each of the metrics that any run has."""
    drawn = []
    for metric, title in title_by_metric.items():
        curves = [run.curve(metric) for run in runs]
        if any(curves):
            drawn.append(charts.chart(title, curves))
    return drawn


def _seconds_per_phase(runs: Sequence[LoggedRun], logged: Sequence[str]) -> list[dict[str, float]]:
    """For each run, the mean seconds of each phase that any run has timed, by the phase's label."""
    timed = [name.removeprefix(TIMING_PREFIX) for name in logged if name.startswith(TIMING_PREFIX)]
    phases = [phase for phase in _PHASE_LABELS if phase in timed]
    phases += [phase for phase in timed if phase not in _PHASE_LABELS and phase not in _OVERLAPPING_TIMINGS]

    def mean_seconds(run: LoggedRun, phase: str) -> float:
        return fmean([seconds for _, seconds in run.curve(TIMING_PREFIX + phase)] or [0])

    return [{_PHASE_LABELS.get(phase, phase): mean_seconds(run, phase) for phase in phases} for run in runs]


def _percent_saved_by_packing(run: LoggedRun) -> Curve:
    """The percentage of each step's tokens that were not computed.

    It is negative if padding adds more tokens than are saved by sharing prefixes and by skipping tokens.
    """
    real_tokens = dict(run.curve("packing/real_tokens"))
    return [
        (step, 100 - 100 * computed_tokens / real_tokens[step])
        for step, computed_tokens in run.curve("packing/computed_tokens")
        if real_tokens.get(step)
    ]


# The rest are the filters that page.html uses for the cells of its tables.


def _as_text(value: Any) -> str:
    """Any value as printable text. A list of messages becomes a transcript."""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = "\n".join(map(_format_message, value))
    return printable(str(value), keep="\n\t")


def _conversation(rollout: Rollout) -> str:
    """The whole conversation if the episode may have several turns, and otherwise the completion."""
    return _as_text(rollout.get("messages") or rollout.get("completion"))


def _reward_details(rollout: Rollout) -> str:
    """What explains the rollout's reward and advantage. Rollouts of release 9a27119 have none of these fields."""
    fields = {name: rollout[name] for name in ("failure", "length_penalty", "stop_reason") if rollout.get(name)}
    if "advantage" in rollout:
        fields["advantage"] = "not trained on" if rollout["advantage"] is None else rollout["advantage"]
    lines = _labelled_lines(rollout.get("rewards")) + _labelled_lines(rollout.get("details")) + _labelled_lines(fields)
    return "\n".join(lines)


def _data_row(rollout: Rollout) -> str:
    """Where the rollout's row is in the data, and the row's columns other than the prompt."""
    columns = {name: value for name, value in rollout.get("columns", {}).items() if value != rollout.get("prompt")}
    return "\n".join([rollout.get("row", ""), *_labelled_lines(columns)])


def _labelled_lines(values: Mapping[str, Any] | None) -> list[str]:
    lines = []
    for name, value in (values or {}).items():
        text = _format_number(value) if isinstance(value, float) else shorten(str(value), 300)
        lines.append(f"{name}: {text}")
    return lines


def _format_message(message: Mapping[str, Any]) -> str:
    """A message's role, then its reasoning, its content and its tool calls."""
    lines = []
    reasoning = [message[name] for name in REASONING_FIELDS if message.get(name)]
    if reasoning:
        lines.append(f"(thinks) {reasoning[0]}")
    if content := str(message.get("content")):
        lines.append(content)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        lines.append(f"→ {function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})")
    return f"{message.get('role')}: " + "\n".join(lines)
