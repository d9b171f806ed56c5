"""A scored episode, in the forms in which it is stored in the run folder, sent to W&B and printed."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from nemo_rl.base.failure import Failure
from nemo_rl.base.image import Image
from nemo_rl.base.secrets import redacted
from nemo_rl.tracking.folder import finite
from nemo_rl.tracking.thumbnails import stored_images, with_notes

IMAGES_COLUMN = "images"  # of a W&B table


@dataclass(frozen=True)
class Sample:
    """One line of `rollouts.jsonl` or `validation.jsonl`. docs/reference/run-folder.md describes the fields."""

    group: int  # the samples of one prompt have the same number
    prompt: str | list[dict[str, Any]]
    completion: str
    reward: float  # NaN if the reward failed, or if nothing scores the samples
    rewards: Mapping[str, float | None] = field(default_factory=dict)  # by reward function
    details: Mapping[str, Any] = field(default_factory=dict)  # what the reward functions logged about this sample
    failure: str | None = None
    length_penalty: float = 0.0
    advantage: float | None = None
    stop_reason: str | None = None
    row: str = ""  # where the prompt is in the data
    columns: Mapping[str, Any] = field(default_factory=dict)  # the data row's values
    messages: list[dict[str, Any]] | None = None  # the whole conversation, if it may have several turns
    # Stored only with `messages`. Each is None where `reward` is NaN or `advantage` is None.
    turn_rewards: list[float] | None = None
    turn_advantages: list[float] | None = None  # each is the mean over the turn's tokens
    dataset: str | None = None  # the name of the row's data set, if it has one
    images: tuple[Image, ...] = ()  # not stored: the other fields name their thumbnails, as in `thumbnails.py`


def as_records(samples: Iterable[Sample]) -> list[dict[str, Any]]:
    """Convert samples to dicts of plain JSON values, with secrets redacted.

    Every sample goes through this function before it is stored or sent.
    """
    records = []
    for sample in samples:
        record = dict(vars(sample))
        del record["images"]
        if sample.messages is None:
            del record["turn_rewards"], record["turn_advantages"]
        for optional in ("messages", "dataset"):
            if record[optional] is None:
                del record[optional]
        records.append(record)
    return redacted(records, objects_as_text=True) if records else []


def as_table(step: int, records: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Convert the result of `as_records` to the rows of a W&B table, which needs the same keys and types in each row.

    Each reward and each detail gets a column. Other nested values become JSON text. If a sample has images,
    `IMAGES_COLUMN` lists their thumbnails, as paths within the run folder.
    """
    rows = []
    for record in records:
        row: dict[str, Any] = {"step": step}
        if images := stored_images(record):
            row[IMAGES_COLUMN] = [image["thumbnail"] for image in images]
            record = with_notes(record)
        row |= {name: _as_cell(value) for name, value in record.items() if name not in ("rewards", "details")}
        row |= {f"rewards/{name}": value for name, value in record["rewards"].items()}
        row |= {f"details/{name}": _as_text(value) for name, value in record["details"].items()}
        rows.append(row)
    columns = dict.fromkeys(name for row in rows for name in row)  # a failed episode lacks some of them
    return [{name: row.get(name) for name in columns} for row in rows]


def failure_report(failure: Failure, sample: Sample) -> str:
    """Describe a failure for the terminal: its cause, its traceback, and the input of the function that failed."""
    (record,) = as_records([sample])
    report = f"Warning: {failure.cause}, for {sample.row}. More of this kind are only counted.\n{failure.traceback}"
    for name in ("prompt", "completion", "columns"):
        report += f"  {name}: {_cut_middle(repr(with_notes(record[name])), 1000)}\n"
    return report.rstrip()


def shorten(text: str, limit: int) -> str:
    """Cut the middle out of a text that has over `limit` characters. Redacts first, or a cut might halve a secret."""
    return _cut_middle(redacted(text), limit)


def _cut_middle(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]} … {text[-limit // 2 :]}"


def _as_cell(value: Any) -> Any:
    return finite(value) if isinstance(value, int | float) else _as_text(value)


def _as_text(value: Any) -> str | None:
    return value if isinstance(value, str | None) else json.dumps(value, ensure_ascii=False)
