"""The folders `step_N`. One appears by a rename once it is whole, and disappears by a rename before it is deleted."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import MARKER, earlier_config

FORMAT_VERSION = 1
RECORD, STATE, MODEL_FILES, CHECKPOINTS = "checkpoint.json", "state", "huggingface", "checkpoints"
_NAME = re.compile(r"step_(\d+)")
_UNFINISHED = re.compile(r"\.step_\d+\.(partial|deleted)")


@dataclass(frozen=True)
class Record:
    """All that a run needs to go on, besides its tensors. All random streams follow from its seed and `step`."""

    step: int
    algorithm: str
    config: dict[str, Any]
    metrics: dict[str, float | None]
    data_digest: str
    tokenizer: str  # its fingerprint
    data_position: int
    optimizer_steps: int
    skipped_in_a_row: int
    starting_model: str  # a hub id, or an absolute path
    starting_weights: str  # their fingerprint


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record
    files: dict[str, int]  # and their sizes

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            values = json.loads((path / RECORD).read_bytes())
            version = values.pop("format_version")
            if version == FORMAT_VERSION:
                files = dict(values.pop("files"))
                return cls(path, Record(**values), files)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is not a checkpoint of nemo_rl ({first_line(error)}). Move it away.") from error
        raise UserError(f"{path} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade.")

    def check_whole(self) -> None:
        for name, size in self.files.items():
            if not (file := self.path / name).is_file() or file.stat().st_size != size:
                raise UserError(
                    f"{file} is missing or has changed size. Restore it, or move {self.path.name} away to use an "
                    "earlier checkpoint."
                )


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    paths = [path for path in folder.iterdir() if _NAME.fullmatch(path.name)] if folder.is_dir() else []
    return sorted(map(Checkpoint.open, paths), key=lambda checkpoint: checkpoint.record.step)


def find_checkpoint(name: str) -> Checkpoint:
    """The one at this path, or the latest of a run's folder or a folder of checkpoints."""
    path = Path(name).expanduser()
    if (path / RECORD).exists():
        return Checkpoint.open(path)
    if found := list_checkpoints(path) or list_checkpoints(path / CHECKPOINTS):
        return found[-1]
    config = earlier_config(name) if (path / MARKER).exists() else None
    elsewhere = config and config["checkpointing"]["checkpoint_dir"]
    if elsewhere and (found := list_checkpoints(Path(elsewhere).expanduser())):
        return found[-1]
    raise UserError(f"No checkpoint at {name}. Give a run's folder, or one such as RUN/{CHECKPOINTS}/step_10.")


@contextmanager
def staged(folder: Path, step: int) -> Iterator[Path]:
    """A folder to write in, which becomes `step_N` if the block ends well."""
    partial = folder / f".step_{step}.partial"
    try:
        partial.mkdir()
        yield partial
        partial.rename(folder / f"step_{step}")
        _sync(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def seal(partial: Path, record: Record) -> None:
    """Write the record, and wait until everything is on the disk."""
    files = _sizes(partial)
    values = {"format_version": FORMAT_VERSION, **asdict(record), "files": files}
    (partial / RECORD).write_text(json.dumps(values, allow_nan=False))
    for path in (*partial.rglob("*"), partial):
        _sync(path)


def prune(folder: Path, keep: int | None, metric: str, higher_is_better: bool) -> None:
    """Keep the latest and the best `keep`. Those without the metric rank last, and in a tie the later wins.

    One that was saved under another rule for keeping, or that someone has put files in, is left alone.
    """

    def rule(checkpoint: Checkpoint) -> list[Any]:
        section = checkpoint.record.config.get("checkpointing", {})
        return [section.get(key) for key in ("keep_top_k", "metric_name", "higher_is_better")]

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        value = checkpoint.record.metrics.get(metric)
        return value is not None, (value or 0) * (1 if higher_is_better else -1), checkpoint.record.step

    found = list_checkpoints(folder)
    found = [checkpoint for checkpoint in found if rule(checkpoint) == rule(found[-1])]
    surplus: Sequence[Checkpoint] = [] if keep is None else sorted(found, key=merit, reverse=True)[keep:]
    for checkpoint in surplus:
        if checkpoint is not found[-1] and _sizes(checkpoint.path).keys() <= {*checkpoint.files, RECORD}:
            checkpoint.path.rename(folder / f".{checkpoint.path.name}.deleted")
    remove_unfinished(folder)


def remove_unfinished(folder: Path) -> None:
    for path in folder.iterdir():
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _sizes(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)
