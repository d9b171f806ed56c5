"""Choosing the samples that the page of `nemo-rl compare` shows, and turning them into text and thumbnails.

A log of samples may have gigabytes, so it is streamed, and only the lines of the chosen steps are parsed.
"""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from nemo_rl.chat.messages import REASONING_FIELDS
from nemo_rl.cli.compare.summary import format_number
from nemo_rl.cli.compare.thumbnails import Thumbnail, read_thumbnail
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.samples import shorten
from nemo_rl.tracking.thumbnails import StoredImage, content_pieces, note_for, stored_images, with_notes

SAMPLES_SHOWN = 8  # of one step; a step with more than four data sets shows two samples of each
THUMBNAILS_SHOWN = 16  # in one cell; further images get a note
_STEP = re.compile(rb'"step": ?(\d{1,18})[,}]')  # a run writes the step first, so the first match is the record's

type Record = dict[str, Any]  # a line of rollouts.jsonl or validation.jsonl
type Cell = list[str | Thumbnail]
type _Pieces = list[str | StoredImage]


@dataclass(frozen=True)
class ShownSample:
    """The cells of one row in a table of samples."""

    dataset: str  # empty if the sets have no names
    reward: str
    why: Cell
    prompt: Cell
    completion: Cell
    data_row: Cell

    @property
    def cells(self) -> list[Cell]:
        return [self.why, self.prompt, self.completion, self.data_row]


def shown_samples(path: Path) -> dict[int, list[ShownSample]]:
    """For the first, the middle and the last step of a log: the best and the worst sample of some groups of each set.

    Raises:
        UserError: The log exists and cannot be read.
    """
    if not path.is_file():
        return {}
    shown = {}
    try:
        with path.open("rb", buffering=2**20) as file:
            spans = _spans_of_steps(file)
            steps = sorted(spans)
            for step in dict.fromkeys([steps[0], steps[len(steps) // 2], steps[-1]] if steps else []):
                if records := _choose(_records_of_step(file, step, spans[step])):
                    shown[step] = [_as_cells(record, path.parent) for record in records]
    except OSError as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}).") from error
    return shown


def _spans_of_steps(file: BinaryIO) -> dict[int, tuple[int, int]]:
    """For each step, the offsets at which its first line starts and its last line ends."""
    spans: dict[int, tuple[int, int]] = {}
    offset = 0
    for line in file:
        if line.endswith(b"\n") and (match := _STEP.search(line)):  # the last line may still be being written
            step = int(match[1])
            spans[step] = (spans[step][0] if step in spans else offset, offset + len(line))
        offset += len(line)
    return spans


def _records_of_step(file: BinaryIO, step: int, span: tuple[int, int]) -> Iterator[Record]:
    start, end = span
    file.seek(start)
    while file.tell() < end and (line := file.readline()):
        try:
            record = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(record, dict) and record.get("step") == step:
            yield record


def _choose(records: Iterable[Record]) -> list[Record]:
    """The best and the worst sample of the first groups of each data set."""
    groups_by_set = defaultdict[Any, dict[Any, list[Record]]](dict)
    for record in records:
        groups = groups_by_set[record.get("dataset")]
        group = record.get("group")
        if group in groups or len(groups) < SAMPLES_SHOWN:
            groups[group] = _best_and_worst([*groups.get(group, []), record])

    chosen = []
    for groups in groups_by_set.values():
        extremes = [record for group in groups.values() for record in group]
        chosen += extremes[: max(2, SAMPLES_SHOWN // len(groups_by_set))]
    return chosen


def _best_and_worst(group: list[Record]) -> list[Record]:
    """The group's samples with the highest and the lowest reward. A failed reward counts as the lowest."""
    best_first = sorted(group, key=lambda record: math.inf if record.get("reward") is None else -record["reward"])
    return [best_first[0], best_first[-1]] if len(group) > 1 else group


def _as_cells(record: Record, folder: Path) -> ShownSample:
    return ShownSample(
        dataset=str(record.get("dataset") or ""),
        reward="failed" if record.get("reward") is None else f"{record['reward']:.3g}",
        why=[_reward_details(record)],
        prompt=_as_cell(_as_pieces(record.get("prompt")), folder),
        # An episode is shown whole.
        completion=_as_cell(_as_pieces(record.get("messages") or record.get("completion")), folder),
        data_row=_as_cell(_data_row(record), folder),
    )


def _as_cell(pieces: _Pieces, folder: Path) -> Cell:
    """Give each image its thumbnail from the run's `folder`, or else a note."""
    cell: Cell = []
    image_count = 0
    for piece in pieces:
        if isinstance(piece, str):
            cell.append(piece)
            continue
        image_count += 1
        thumbnail = read_thumbnail(piece, folder) if image_count <= THUMBNAILS_SHOWN else None
        cell.append(thumbnail or note_for(piece))
    return cell


def _as_pieces(value: Any) -> _Pieces:
    """Any value as text and images. A list of messages becomes a transcript."""
    if isinstance(value, list) and all(isinstance(message, dict) for message in value):
        return _joined_lines(map(_format_message, value))
    return [str(value)]


def _joined_lines(lines: Iterable[_Pieces]) -> _Pieces:
    return [piece for line in lines for piece in ("\n", *line)][1:]


def _reward_details(record: Record) -> str:
    """What explains the sample's reward and advantage. Samples of release 9a27119 have none of these fields."""
    names = ("failure", "length_penalty", "stop_reason", "decoding")
    fields = {name: record[name] for name in names if record.get(name)}
    if "advantage" in record:
        fields["advantage"] = "not trained on" if record["advantage"] is None else record["advantage"]
    lines = _labelled_lines(record.get("rewards")) + _labelled_lines(record.get("details")) + _labelled_lines(fields)
    return "\n".join(lines + _turn_lines(record))


def _turn_lines(record: Record) -> list[str]:
    """Each turn's reward and advantage, if the episode has several turns. Earlier releases stored neither."""
    columns = {name: record.get(f"turn_{name}s") or [] for name in ("reward", "advantage")}
    turn_count = max(map(len, columns.values()))
    lines = []
    for turn in range(turn_count if turn_count > 1 else 0):
        values = [f"{name} {values[turn]:.3g}" for name, values in columns.items() if turn < len(values)]
        lines.append(f"turn {turn + 1}: {', '.join(values)}")
    return lines


def _data_row(record: Record) -> _Pieces:
    """Where the sample's row is in the data, its columns other than the prompt, and images that no other cell has."""
    columns = {name: value for name, value in record.get("columns", {}).items() if value != record.get("prompt")}
    shown = stored_images([record.get("prompt"), record.get("messages")])
    images = [image for image in stored_images(columns) if image not in shown]
    return ["\n".join([record.get("row", ""), *_labelled_lines(with_notes(columns))]), *images]


def _labelled_lines(values: Mapping[str, Any] | None) -> list[str]:
    lines = []
    for name, value in (values or {}).items():
        text = format_number(value) if isinstance(value, float) else shorten(str(value), 300)
        lines.append(f"{name}: {text}")
    return lines


def _format_message(message: Mapping[str, Any]) -> _Pieces:
    """A message's role, then its reasoning, its content and its tool calls."""
    lines: list[_Pieces] = []
    reasoning = [message[name] for name in REASONING_FIELDS if message.get(name)]
    if reasoning:
        lines.append([f"(thinks) {reasoning[0]}"])
    content = content_pieces(message.get("content"))
    if any(content):
        lines.append(content)
    for call in message.get("tool_calls") or ():
        function = call["function"]
        lines.append([f"→ {function['name']}({json.dumps(function['arguments'], ensure_ascii=False)})"])
    return [f"{message.get('role')}: ", *_joined_lines(lines)]
