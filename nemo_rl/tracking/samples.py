"""A scored episode as it is stored and shown. docs/runs.md describes the fields."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.rewards.outcomes import Failure
from nemo_rl.tracking.folder import finite


@dataclass(frozen=True)
class Sample:
    group: int
    prompt: str | list[dict[str, Any]]
    completion: str
    reward: float
    rewards: Mapping[str, float | None] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    failure: str | None = None
    length_penalty: float = 0.0
    advantage: float | None = None
    stop_reason: str | None = None
    row: str = ""
    columns: Mapping[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] | None = None  # the whole conversation, if it may have several turns

    @property
    def fields(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "messages" or value is not None}


def failure_report(failure: Failure, sample: Sample) -> str:
    """Its cause and traceback, and what the function was given."""
    given = (f"  {name}: {shorten(repr(vars(sample)[name]), 1000)}\n" for name in ("prompt", "completion", "columns"))
    heading = f"Warning: {failure.cause}, for {sample.row}. More of this kind are only counted."
    return f"{heading}\n{failure.traceback}{''.join(given)}".rstrip()


def as_table(step: int, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Rows with one type under each key. Each reward and detail has a column, and other structures are JSON."""
    details = dict.fromkeys(name for sample in samples for name in sample.details)
    return [
        {
            "step": step,
            **{name: _cell(value) for name, value in sample.fields.items() if name not in ("rewards", "details")},
            **{f"rewards/{name}": value for name, value in sample.rewards.items()},
            **{f"details/{name}": _text(sample.details.get(name)) for name in details},
        }
        for sample in samples
    ]


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def _cell(value: Any) -> Any:
    return finite(value) if isinstance(value, int | float) else _text(value)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)
