"""Writing, pruning and restoring the checkpoints of a run. The session decides when."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.checkpoint import folder as folders
from nemo_rl.checkpoint.config import ALLOW_CHANGES, REWARD_KEYS, TUNABLE, CheckpointingConfig
from nemo_rl.checkpoint.folder import MODEL_FILES, STATE, Checkpoint, Record, list_checkpoints, set_aside
from nemo_rl.checkpoint.keeping import Health, are_comparable, prune
from nemo_rl.errors import UserError
from nemo_rl.policy.driver import Policy
from nemo_rl.tracking.folder import finite

type Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Identity:
    """What makes a run the same run."""

    algorithm: str
    config: dict[str, Any]  # with secrets redacted
    data_digest: str
    validation_digest: str
    tokenizer: str
    digests: Callable[[], dict[str, str]]  # as in `Record`. They grow in number when the user's code imports a module

    def changed_since(self, checkpoint: Checkpoint) -> list[str]:
        """The names of the digests that differ."""
        return [name for name, now in self.digests().items() if checkpoint.record.digests.get(name, now) != now]

    def check_unchanged(self, checkpoint: Checkpoint, config: CheckpointingConfig) -> None:
        if not config.allow_changes and (changed := self.changed_since(checkpoint)):
            raise UserError(
                f"Cannot resume {checkpoint.path}: {' and '.join(changed)} {'have' if changed[1:] else 'has'} changed "
                f"since then. {ALLOW_CHANGES} To start a new run, give another logger.log_dir."
            )


@dataclass
class Saver:
    config: CheckpointingConfig  # with its metric filled in
    folder: Path
    identity: Identity
    policy: Policy
    write_model_files: Callable[[Path], None]
    size: Callable[[], int]  # about the bytes of a checkpoint
    warn: Callable[[str], None]
    on_saved: Callable[[], None] = lambda: None

    health: Health = field(default_factory=Health)
    unsaved: Record | None = None  # of the last step, if it has no checkpoint
    _write_more: Callable[[Path], None] = lambda _: None
    _restored: Checkpoint | None = None
    _reported: set[str] = field(default_factory=set)  # the changes since that
    _may_prune: bool = False
    _pending: Future[None] | None = None

    def check_starting_weights(self, checkpoint: Checkpoint) -> None:
        if checkpoint.record.starting_weights != self.policy.capabilities.starting_weights:
            raise UserError(
                f"policy.model_name={self.policy.config.model_name} has other weights than when the run of "
                f"{checkpoint.path} began. Put those back, or give another logger.log_dir."
            )

    def restore(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.record
        checkpoint.check_files(checkpoint.left_to_ranks, self.policy.checksums)
        self.policy.load(checkpoint.path / STATE, record.optimizer_steps, record.skipped_in_a_row)
        self._restored = checkpoint
        self._may_prune = are_comparable(record, self._record(record.step, record.data_position, {}))

    def changes(self) -> Iterator[tuple[int, str, Any, Any]]:
        """What differs from the restored checkpoint, each once: from which step, what, its old value and its new.

        Raises unless the change is allowed. A module that a reward imports in its body shows only once that has run.
        """
        if not self._restored:
            return
        self.identity.check_unchanged(self._restored, self.config)
        record = self._restored.record
        earlier = dict(dotted(record.config)) | record.digests
        keys = {key: value for key, value in dotted(self.identity.config) if key in (*TUNABLE, *REWARD_KEYS)}
        for name, now in (keys | self.identity.digests()).items():
            # A key that was off and is now unset has not changed.
            if (was := earlier.get(name, now)) != now and (was, now) != (False, None) and name not in self._reported:
                self._reported.add(name)
                yield record.step + 1, name, was, now

    def note_step(self, step: int, data_position: int, metrics: Metrics, write_more: Callable[[Path], None]) -> None:
        """Remember what a checkpoint of this step would record."""
        self.health.add(step, metrics)
        self.unsaved = self._record(step, data_position, metrics) if self.config.enabled else None
        self._write_more = write_more

    def poll_save(self) -> None:
        """Raise if the last save has failed. If it has ended well, prune, now that its weights have been tried."""
        if self._pending and self._pending.done():
            self.wait()
        self._prune_if_due()

    @contextmanager
    def saving(self) -> Iterator[Callable[[Metrics], float]]:
        """Begin to save the unsaved step. That goes on after the block, and its checkpoint appears once it is whole.

        The block must call what it is given, with the step's metrics. That returns the seconds that training stood.
        """
        start, late_metrics = time.perf_counter(), dict[str, float | None]()
        self.wait()
        self._prune_if_due()
        record, self.unsaved = self.unsaved, None
        assert record is not None

        def add(metrics: Metrics) -> float:
            late_metrics.update(_storable(metrics))
            return seconds

        with self._writing():
            partial = folders.begin(self.folder, record.step)
        with self._writing(partial):
            self.policy.start_save(partial / STATE)
            self.write_model_files(partial / MODEL_FILES)
            self._write_more(partial)
        seconds = time.perf_counter() - start
        with self._writing(partial, is_logged=True):
            yield add
        thread = ThreadPoolExecutor(1)
        self._pending = thread.submit(self._finish, partial, replace(record, metrics=record.metrics | late_metrics))
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Until the checkpoint that is being written is whole. Raises if it could not be."""
        if pending := self._pending:
            self._pending = None
            pending.result()
            self._may_prune = True

    def prune(self, sound_step: int) -> None:
        """Nothing goes while gradients are not finite."""
        if self.config.enabled and not self.policy.skipped_in_a_row:
            self._may_prune = False
            try:
                prune(self.folder, self.config, self.warn, sound_step)
            except OSError as error:
                self.warn(f"Cannot delete old checkpoints in {self.folder} ({type(error).__name__}: {error.strerror}).")

    def quarantine_diverged(self) -> str:
        """Set aside what this start has saved since the weights were last sound, and say where a rerun begins."""
        kept, resumed_step = [], self._restored.record.step if self._restored else 0
        for checkpoint in list_checkpoints(self.folder, lambda _: None):
            if checkpoint.record.step > max(self.health.sound_step, resumed_step):
                self.warn(f"{checkpoint.path.name} has diverged weights. It is now {set_aside(checkpoint.path)}.")
            else:
                kept.append(checkpoint.path)
        if not kept:
            return "There is no checkpoint from before that."
        earlier = f", or from {kept[-2].name} if you move that away" if kept[1:] else ""
        return f"With another rate, clip or KL weight, the same command goes on from {kept[-1]}{earlier}."

    def _prune_if_due(self) -> None:
        if self._may_prune:
            self.prune(self.health.sound_step)

    def _finish(self, partial: Path, record: Record) -> None:
        with self._writing(partial, is_logged=True):
            written = self.policy.finish_save(partial / STATE)
            folders.seal(partial, record, {f"{STATE}/{name}": own for name, own in written.items()})
            folders.publish(partial, record.step)
        self.on_saved()

    @contextmanager
    def _writing(self, partial: Path | None = None, is_logged: bool = False) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            if partial:
                folders.abandon(partial, is_logged)
            if not isinstance(error, OSError):
                raise
            raise UserError(
                f"Cannot write the checkpoint in {self.folder} ({str(error).rstrip('.')}). {self._room()} Earlier "
                "checkpoints are intact."
            ) from error

    def _room(self) -> str:
        folder = self.folder.resolve()
        disk = next(path for path in (folder, *folder.parents) if os.path.ismount(path))
        return (
            f"It needs about {_bytes(self.size())}, and the disk at {disk} has {_bytes(shutil.disk_usage(disk).free)} "
            "free. Make room, or move the folder and set checkpointing.checkpoint_dir."
        )

    def _record(self, step: int, data_position: int, metrics: Metrics) -> Record:
        return Record(
            step=step,
            algorithm=self.identity.algorithm,
            config=self.identity.config,
            metrics=_storable(metrics),
            data_digest=self.identity.data_digest,
            tokenizer=self.identity.tokenizer,
            data_position=data_position,
            optimizer_steps=self.policy.steps,
            skipped_in_a_row=self.policy.skipped_in_a_row,
            starting_model=self.policy.config.model_name,
            starting_weights=self.policy.capabilities.starting_weights,
            digests=(self._restored.record.digests if self._restored else {}) | self.identity.digests(),
            validation_digest=self.identity.validation_digest,
        )


def _storable(metrics: Metrics) -> dict[str, float | None]:
    return {name: finite(value) for name, value in metrics.items()}


def _bytes(count: int) -> str:
    unit, size = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20)
    return f"{count / size:,.1f} {unit}"
