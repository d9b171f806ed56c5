"""The folders `step_N`. One appears by a rename once it is whole, and disappears by a rename before it is deleted."""

import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from itertools import count
from pathlib import Path
from typing import Any, Self

from nemo_rl.base import checksums
from nemo_rl.base.streams import warn
from nemo_rl.checkpoint.migrations import migrated_record
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.folder import MARKER, earlier_config

FORMAT_VERSION = 2  # 1 differs only in its `state` folder
RECORD, STATE, MODEL_FILES, CHECKPOINTS = "checkpoint.json", "state", "huggingface", "checkpoints"
SET_ASIDE = "set_aside"
MOST_READ_BY_THE_DRIVER = 2**34  # bytes of tensors that it checks itself, before any worker starts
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
    # By name, of what shapes the updates from outside the config: the user's code, other models, the policy's files.
    digests: dict[str, str] = field(default_factory=dict)
    validation_digest: str = ""  # of the rows that its metrics were measured on


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    record: Record
    files: dict[str, int]  # and their sizes
    checksums: dict[str, str]  # release 9a27119 wrote none

    @classmethod
    def open(cls, path: Path) -> Self:
        try:
            values = json.loads((path / RECORD).read_bytes())
            if (version := values["format_version"]) in range(1, FORMAT_VERSION + 1):
                if "checksums" in values and values.pop("checksum") != _checksum(values):
                    raise ValueError("its content does not match its checksum")
                del values["format_version"]
                files, sums = dict(values.pop("files")), dict(values.pop("checksums", {}))
                return cls(path, Record(**migrated_record(values)), files, sums)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} is not a checkpoint of nemo_rl, or its {RECORD} is damaged ({first_line(error)}). Restore "
                "it, or move it away."
            ) from error
        raise UserError(f"{path} has format version {version}, and this release reads up to {FORMAT_VERSION}. Upgrade.")

    def check_sizes(self) -> None:
        for name, size in self.files.items():
            if not (file := self.path / name).is_file() or file.stat().st_size != size:
                raise self._damaged(name, "is missing or has changed size")

    @property
    def left_to_ranks(self) -> list[str]:
        """The files that the policy's ranks check between them, before they load."""
        names = [name for name in self.checksums if name.startswith(f"{STATE}/")]
        return names if sum(self.files[name] for name in names) > MOST_READ_BY_THE_DRIVER else []

    def check_whole(self, but: Collection[str] = ()) -> None:
        """This reads every file."""
        self.check_sizes()
        self.check_files(sorted(self.checksums.keys() - but), checksums.of_files)

    def check_files(self, names: Sequence[str], sums: Callable[[Path, Sequence[str]], Mapping[str, str]]) -> None:
        try:
            found = sums(self.path, names)
        except OSError as error:
            raise UserError(f"Cannot read the checkpoint in {self.path} ({first_line(error)}).") from error
        for name in names:
            if found[name] != self.checksums[name]:
                raise self._damaged(name, "is damaged: its content does not match its checksum")

    def is_as_saved(self) -> bool:
        """Whether nobody has put files in it."""
        return _sizes(self.path).keys() <= {*self.files, RECORD}

    def _damaged(self, name: str, cause: str) -> UserError:
        return UserError(
            f"{self.path / name} {cause}. Restore it, or move {self.path.name} away to use an earlier checkpoint."
        )


def list_checkpoints(folder: Path, report: Callable[[str], None] = warn) -> list[Checkpoint]:
    """Those whose files are all there, oldest first. `report` is told of the others."""
    found = []
    for path in _step_folders(folder):
        try:
            (checkpoint := Checkpoint.open(path)).check_sizes()
            found.append(checkpoint)
        except UserError as error:
            report(f"Passing over {path.name}. {error}")
    return sorted(found, key=lambda checkpoint: checkpoint.record.step)


def latest_checkpoint(folder: Path, report: Callable[[str], None] = warn) -> Checkpoint | None:
    """Refuses if files of the latest are missing: to use an earlier one is the user's choice."""
    if not (paths := _step_folders(folder)):
        return None
    Checkpoint.open(paths[-1]).check_sizes()
    return list_checkpoints(folder, report)[-1]


def find_checkpoint(name: str) -> Checkpoint:
    """The one at this path, or the latest of a run's folder or a folder of checkpoints."""
    path = Path(name).expanduser()
    if (path / RECORD).exists():
        return Checkpoint.open(path)
    if found := latest_checkpoint(path) or latest_checkpoint(path / CHECKPOINTS):
        return found
    config = earlier_config(name) if (path / MARKER).exists() else None
    elsewhere = config and config["checkpointing"]["checkpoint_dir"]
    if elsewhere and (found := latest_checkpoint(Path(elsewhere).expanduser())):
        return found
    raise UserError(f"No checkpoint at {name}. Give a run's folder, or one such as RUN/{CHECKPOINTS}/step_10.")


def begin(folder: Path, step: int) -> Path:
    """A folder to write in, until `seal` and `publish`, or `abandon`."""
    (partial := _partial(folder, step)).mkdir(parents=True, exist_ok=True)
    return partial


def publish(partial: Path, step: int) -> None:
    if (target := partial.with_name(f"step_{step}")).exists():  # someone has put it there since the run began
        set_aside(target)
    partial.rename(target)
    _sync(partial.parent)


def abandon(partial: Path, is_logged: bool) -> None:
    """Free its room. If the log may show the step as saved, the empty folder stays, for `is_accounted_for`."""
    for path in partial.glob("*") if is_logged else [partial]:
        shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink(missing_ok=True)


def seal(partial: Path, record: Record, written: Mapping[str, str] | None = None) -> None:
    """Write the record, and wait until everything is on the disk. `written` has the checksums of others' files."""
    files, sums = _sizes(partial), dict(written or {})
    sums |= checksums.of_files(partial, files.keys() - sums.keys())
    values = {"format_version": FORMAT_VERSION, **asdict(record), "files": files, "checksums": sums}
    values = json.loads(json.dumps(values, allow_nan=False))  # as it will be read
    (partial / RECORD).write_text(json.dumps(values | {"checksum": _checksum(values)}))
    for path in (*partial.rglob("*"), partial):
        _sync(path)


def is_accounted_for(folder: Path, steps: Sequence[int]) -> bool:
    """Whether the run itself is why the steps that it logged as saved have no checkpoint.

    It logs a step while that is being written, and it sets aside what it saved after diverging.
    """
    return _partial(folder, steps[0]).exists() or (folder / SET_ASIDE / f"step_{steps[-1]}").exists()


def set_aside(path: Path) -> Path:
    """Move a checkpoint to where no run looks for it or deletes it."""
    (aside := path.parent / SET_ASIDE).mkdir(exist_ok=True)
    names = (f"{path.name}.{number}" if number else path.name for number in count())
    return path.rename(next(aside / name for name in names if not (aside / name).exists()))


def delete(checkpoint: Checkpoint) -> None:
    doomed = checkpoint.path.rename(checkpoint.path.with_name(f".{checkpoint.path.name}.deleted"))
    shutil.rmtree(doomed, ignore_errors=True)


def remove_unfinished(folder: Path) -> None:
    for path in folder.iterdir():
        if _UNFINISHED.fullmatch(path.name):
            shutil.rmtree(path, ignore_errors=True)


def _step_folders(folder: Path) -> list[Path]:
    names = filter(None, map(_NAME.fullmatch, os.listdir(folder) if folder.is_dir() else []))
    return [folder / name[0] for name in sorted(names, key=lambda name: int(name[1]))]


def _partial(folder: Path, step: int) -> Path:
    return folder / f".step_{step}.partial"


def _checksum(values: Mapping[str, Any]) -> str:
    return checksums.of_bytes(json.dumps(values, sort_keys=True).encode())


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
