"""A run's folder. docs/runs.md describes the format."""

import fcntl
import json
import math
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any, Self, TextIO

import yaml

from nemo_rl.base.secrets import redacted
from nemo_rl.base.section import as_yaml
from nemo_rl.errors import UserError, first_line

FORMAT_VERSION = 1
MARKER, CONFIG, METRICS, ROLLOUTS = "run.json", "config.yaml", "metrics.jsonl", "rollouts.jsonl"
EVENTS, SUPERSEDED, WANDB, TENSORBOARD = "events.jsonl", "superseded", "wandb.json", "tensorboard"
EXPERT_LOAD = "expert_load.jsonl"
SAVE_TIME, RESCUE = "timing/train/checkpointing", "saved after an error"


def check_can_be_folder(name: str, key: str) -> None:
    path = Path(name).expanduser()
    if not (existing := next(part for part in (path, *path.absolute().parents) if part.exists())).is_dir():
        raise UserError(f"{key}={name} cannot be a folder, because {existing} is a file.")


def is_stored_config(path: Path) -> bool:
    """Whether a run has written this file, rather than a user."""
    return path.name == CONFIG and path.with_name(MARKER).is_file()


def earlier_config(log_dir: str) -> dict[str, Any] | None:
    """The config of the run that has logged here, if any has. Refuses files of these names that are not a run's."""
    check_can_be_folder(log_dir, "logger.log_dir")
    path = Path(log_dir).expanduser()
    held = [
        name for name in (METRICS, ROLLOUTS, CONFIG, MARKER) if (path / name).exists() and (path / name).stat().st_size
    ]
    if not held:
        return None
    try:
        version = json.loads((file := path / MARKER).read_bytes())["format_version"]
        config = dict(yaml.safe_load((file := path / CONFIG).read_bytes())) if held[0] in (METRICS, ROLLOUTS) else None
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        if {METRICS, MARKER} <= set(held):
            raise UserError(
                f"{file} is missing or damaged. Restore it; or to resume without it, give a new logger.log_dir and "
                "set checkpointing.checkpoint_dir to this run's checkpoints."
            ) from None
        raise UserError(f"logger.log_dir={log_dir} already holds a {held[0]}. Give another folder.") from None
    if version != FORMAT_VERSION:
        raise UserError(f"{log_dir} has format version {version}, and this release reads {FORMAT_VERSION}. Upgrade.")
    return config


def read_records(path: Path, report: Callable[[str], None] = lambda _: None) -> Iterator[dict[str, Any]]:
    """The lines of one of a run's logs. `report` is told of broken ones, but not of a last one that is half written."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if record := _record(line):
                yield record
            elif line.strip() and line.endswith(b"\n"):
                report(f"{path}, line {number} is no record of a step, and is left out.")


def saved_steps(folder: Path) -> list[int]:
    """Those that the logs of this run show as saved."""
    due = (row["step"] for row in read_records(folder / METRICS) if row.get(SAVE_TIME))
    return sorted([*due, *(row["step"] for row in read_records(folder / EVENTS) if row.get("event") == RESCUE)])


def _record(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
        return {**record, "step": int(record["step"])}
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        return None


@contextmanager
def locked(path: Path, key: str) -> Iterator[TextIO]:
    """Make the file and its folder, and keep other runs out. `key` is the config's name for the folder."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a")
    except OSError as error:
        raise UserError(f"Cannot write in {path.parent} ({first_line(error)}). Set {key}.") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is using {key}={path.parent}. Give another folder.") from None
        except OSError:
            pass  # some network file systems have no locks
        yield file


class RunFolder:
    """Locked from its creation to the end of its `with` block."""

    def __init__(self, log_dir: str | None) -> None:
        if log_dir is not None:
            earlier_config(log_dir)
        self.path = new_folder() if log_dir is None else Path(log_dir).expanduser()
        self._lock = ExitStack()
        self._unwritten: dict[str, bytes] = {}
        marker = self._lock.enter_context(locked(self.path / MARKER, "logger.log_dir"))
        try:
            if not marker.tell():
                os.write(marker.fileno(), json.dumps({"format_version": FORMAT_VERSION}).encode() + b"\n")
        except OSError as error:
            self._lock.close()
            raise UserError(
                f"Cannot write in {self.path} ({first_line(error)}). Make room, or set logger.log_dir."
            ) from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()

    def begin(self, config: Mapping[str, Any], done: int) -> None:
        """Go on after step `done`. Lines of later steps, which will be taken again, are moved aside."""
        new = self.path / f".{CONFIG}"
        new.write_text(as_yaml([config]), "utf-8")
        new.replace(self.path / CONFIG)
        self._unwritten.clear()
        for name in (METRICS, ROLLOUTS, EVENTS, EXPERT_LOAD):
            if (self.path / name).is_file():
                self._rewind(name, done if done else -1)

    def append(self, name: str, records: Iterable[Mapping[str, Any]], sync: bool = False) -> None:
        """Raises OSError, having written nothing. Lines other than rollouts are then written by the next call."""
        storable = redacted([{key: finite(value) for key, value in record.items()} for record in records])
        lines = [json.dumps(record, default=str) + "\n" for record in storable]
        if not (content := self._unwritten.pop(name, b"") + "".join(lines).encode()):
            return
        path, size = self.path / name, None
        try:
            with path.open("ab") as file:
                size = file.tell()
                file.write(content)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())
        except OSError:
            if name != ROLLOUTS:
                self._unwritten[name] = content
            if size is not None:
                with suppress(OSError):
                    os.truncate(path, size)
            raise

    def read(self, name: str) -> Iterator[dict[str, Any]]:
        return read_records(self.path / name)

    def _rewind(self, name: str, last_step: int) -> None:
        """Lines of later steps, and broken ones, go to `superseded`."""

        def stays(line: bytes) -> bool:
            return (record := _record(line)) is not None and record["step"] <= last_step

        path, new = self.path / name, self.path / f".{name}"
        with path.open("rb") as file:
            if all(stays(line) and line.endswith(b"\n") for line in file):
                return
            file.seek(0)
            (self.path / SUPERSEDED).mkdir(exist_ok=True)
            with new.open("wb") as kept, (self.path / SUPERSEDED / name).open("ab") as aside:
                for line in filter(bytes.strip, file):
                    (kept if stays(line) else aside).write(line.removesuffix(b"\n") + b"\n")
                kept.flush()
                os.fsync(kept.fileno())
        new.replace(path)


def new_folder(parent: str = "results", prefix: str = "") -> Path:
    """Make a folder that is named for the time, and that no other run has."""
    stamp = prefix + time.strftime("%Y-%m-%d_%H-%M-%S")
    for number in count():
        path = Path(parent, f"{stamp}_{number}" if number else stamp).expanduser()
        try:
            path.mkdir(parents=True)
        except OSError as error:
            if not path.exists():
                raise UserError(f"Cannot make {path} ({first_line(error)}). Set logger.log_dir.") from error
        else:
            break
    return path


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
