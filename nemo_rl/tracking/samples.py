"""A scored episode as it is stored and shown. docs/runs.md describes the fields."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.base.secrets import redacted
from nemo_rl.rollouts.scores import Failure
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
        """As they are stored, with secrets redacted."""
        return redacted({name: value for name, value in vars(self).items() if name != "messages" or value is not None})


def failure_report(failure: Failure, sample: Sample) -> str:
    """Its cause and traceback, and what the function was given."""
    given = (f"  {name}: {shorten(repr(sample.fields[name]), 1000)}\n" for name in ("prompt", "completion", "columns"))
    heading = f"Warning: {failure.cause}, for {sample.row}. More of this kind are only counted."
    return f"{heading}\n{failure.traceback}{''.join(given)}".rstrip()


def as_table(step: int, samples: Sequence[Sample]) -> list[dict[str, Any]]:
    """Rows with the same keys, and one type under each. Each reward and detail has a column; the rest is JSON."""
    rows = [
        {
            "step": step,
            **{name: _cell(value) for name, value in sample.fields.items() if name not in ("rewards", "details")},
            **{f"rewards/{name}": value for name, value in sample.rewards.items()},
            **{f"details/{name}": _text(value) for name, value in redacted(sample.details).items()},
        }
        for sample in samples
    ]
    columns = dict.fromkeys(name for row in rows for name in row)  # a failed episode lacks some
    return [{name: row.get(name) for name in columns} for row in rows]


def shorten(text: str, limit: int) -> str:
    text = redacted(text)  # before it is cut, which could leave half a secret
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def _cell(value: Any) -> Any:
    return finite(value) if isinstance(value, int | float) else _text(value)


def _text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False, default=str)
