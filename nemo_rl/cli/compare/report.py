"""What is shown of some runs: tables in the terminal, and one HTML page."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from nemo_rl.base.streams import printable
from nemo_rl.chat.turn_ends import REASONING_FIELDS
from nemo_rl.cli.compare import charts
from nemo_rl.cli.compare.runs import Curve, Recorded, differing_keys, open_runs
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.samples import shorten

_OWN_MARK = b'<meta name="generator" content="nemo-rl compare">'
_CURVES = {
    "train/reward": "Reward",
    "validation/accuracy": "Validation accuracy",
    "validation/reward": "Validation reward",
    "train/turns_per_sample": "Turns an episode",
    "train/loss": "Loss",
    "validation/val_loss": "Validation loss",
    "validation/loss": "Validation loss",
    "train/accuracy": "Pairs ranked rightly",
    "train/token_mult_prob_error": "Generator drift (1 is none)",
    "timing/train/total_step_time": "Seconds a step",
}
_PHASES = {
    "generation": "generation",
    "reward_calculation": "reward",
    "policy_and_reference_logprobs": "logprobs",
    "teacher_logprobs": "teacher",
    "policy_training": "training",
    "refit": "refit",
    "checkpointing": "checkpoints",
}


def compare(names: Sequence[str], out: str) -> None:
    runs, target = open_runs(names), Path(out).expanduser()
    finals, keys = _final_metrics(runs), differing_keys(runs)
    _print_table("Final metrics", runs, finals)
    if keys:
        _print_table("Keys that differ", runs, keys)
    elif len(runs) > 1:
        print("No keys differ.\n")
    try:
        if target.is_file() and (earlier := target.read_bytes()) and _OWN_MARK not in earlier:
            raise UserError(f"{printable(out)} exists and is not a page of this command. Give another with --out.")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_text(_page(runs, finals, keys), "utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {printable(out)} ({first_line(error)}). Give another with --out.") from error
    print(f"Curves and rollouts: {printable(out)}")


def _final_metrics(runs: Sequence[Recorded]) -> dict[str, list[str]]:
    table = {"step": [f"{run.metrics[-1]['step']:,}" if run.metrics else "none yet" for run in runs]}
    logged = dict.fromkeys(name for run in runs for row in run.metrics for name in row)
    parts = [name for name in logged if name.startswith(("train/rewards/", "validation/pass@"))]
    for metric in (*_CURVES, *parts, "performance/tokens_per_sec_per_gpu"):
        cells = ["" if (value := run.final(metric)) is None else _number(value) for run in runs]
        if any(cells):
            table[metric] = cells
    for metric in ("train/reward_failures", "validation/reward_failures", "train/tool_failures"):
        if any(totals := [sum(count for _, count in run.curve(metric)) for run in runs]):
            table[f"{metric}, in all"] = list(map(_number, totals))
    return table


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _print_table(title: str, runs: Sequence[Recorded], table: Mapping[str, Sequence[str]]) -> None:
    rows = [[title, *(run.name for run in runs)], *([f"  {key}", *cells] for key, cells in table.items())]
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [min(60, max(map(len, column))) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    print()


def _page(runs: Sequence[Recorded], finals: Mapping[str, Any], keys: Mapping[str, Any]) -> str:
    curves = {title: [run.curve(metric) for run in runs] for metric, title in _CURVES.items()}
    curves["Tokens saved by packing (%)"] = list(map(_saved, runs))
    phases = [
        {label: fmean([s for _, s in run.curve(f"timing/train/{name}")] or [0]) for name, label in _PHASES.items()}
        for run in runs
    ]
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).parent), autoescape=True, undefined=StrictUndefined
    )
    environment.filters |= {"text": _text, "why": _why, "conversation": _conversation, "source": _source}
    return environment.get_template("page.html").render(
        runs=runs,
        finals=finals,
        keys=keys,
        charts=[charts.chart(title, own) for title, own in curves.items() if any(own)],
        plot=charts,
        phases=phases,
        slowest=max(sum(own.values()) for own in phases) or 1,
    )


def _saved(run: Recorded) -> Curve:
    """Negative where padding outweighs sharing and skipping."""
    real = dict(run.curve("packing/real_tokens"))
    return [
        (step, 100 - 100 * done / real[step]) for step, done in run.curve("packing/computed_tokens") if real.get(step)
    ]


def _why(row: Mapping[str, Any]) -> str:
    """Rollouts of release 9a27119 have none of these fields."""
    fields = {name: row[name] for name in ("failure", "length_penalty", "stop_reason") if row.get(name)}
    advantage = (
        {"advantage": "not trained on" if row["advantage"] is None else row["advantage"]} if "advantage" in row else {}
    )
    return "\n".join(
        line for own in (row.get("rewards"), row.get("details"), fields | advantage) for line in _lines(own)
    )


def _source(row: Mapping[str, Any]) -> str:
    columns = {name: value for name, value in row.get("columns", {}).items() if value != row.get("prompt")}
    return "\n".join([row.get("row", ""), *_lines(columns)])


def _lines(values: Mapping[str, Any] | None) -> list[str]:
    return [
        f"{name}: {_number(value) if isinstance(value, float) else shorten(str(value), 300)}"
        for name, value in (values or {}).items()
    ]


def _conversation(row: Mapping[str, Any]) -> str:
    """The whole of an episode of several turns, or else the completion."""
    return _text(row.get("messages") or row.get("completion"))


def _message(message: Mapping[str, Any]) -> str:
    thoughts = [f"(thinks) {message[name]}" for name in REASONING_FIELDS if message.get(name)]
    calls = [
        f"→ {call['function']['name']}({json.dumps(call['function']['arguments'], ensure_ascii=False)})"
        for call in message.get("tool_calls") or ()
    ]
    return f"{message.get('role')}: " + "\n".join(filter(None, [*thoughts[:1], str(message.get("content")), *calls]))


def _text(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        value = "\n".join(map(_message, value))
    return printable(str(value), keep="\n\t")
