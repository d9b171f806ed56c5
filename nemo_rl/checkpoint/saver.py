"""Writing, pruning and restoring the checkpoints of a run. The `Run` decides when."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.checkpoint import folder as folders
from nemo_rl.checkpoint.config import ALLOW_CHANGES, TUNABLE, CheckpointingConfig
from nemo_rl.checkpoint.folder import MODEL_FILES, STATE, Checkpoint, Record, list_checkpoints, set_aside
from nemo_rl.checkpoint.retention import DivergenceMonitor, are_comparable, prune
from nemo_rl.errors import UserError
from nemo_rl.policy.driver import Policy
from nemo_rl.tracking.folder import finite

type Metrics = Mapping[str, float]
# Adds files to a checkpoint's folder. For those that are still being written, it returns functions that wait for them.
type WriteMore = Callable[[Path], Sequence[Callable[[], None]]]


@dataclass(frozen=True)
class Identity:
    """What a resumed run must have in common with its checkpoint."""

    algorithm: str
    config: dict[str, Any]  # with secrets redacted
    data_digest: str
    data_settings_digest: str
    validation_digest: str
    tokenizer: str
    digests: Callable[[], dict[str, str]]  # as in `Record`. Each module that the user's code imports adds one

    @staticmethod
    def check_unchanged(checkpoint: Checkpoint, config: CheckpointingConfig, digests: Mapping[str, str]) -> None:
        """Refuse `digests` that differ from the checkpoint's, unless the config allows changes."""
        changed = [name for name, digest in digests.items() if checkpoint.record.digests.get(name, digest) != digest]
        if changed and not config.allow_changes:
            raise UserError(
                f"Cannot resume {checkpoint.path}: {' and '.join(changed)} {'have' if changed[1:] else 'has'} changed "
                f"since then. {ALLOW_CHANGES} To start a new run, give another logger.log_dir."
            )


@dataclass
class Saver:
    """After each step, `note_step` records what its checkpoint would hold. `saving` then writes it, if it is due."""

    config: CheckpointingConfig  # with its metric filled in
    folder: Path
    identity: Identity
    policy: Policy
    write_model_files: Callable[[Path], None]
    estimate_bytes: Callable[[], int]  # of a checkpoint, for the message when the disk is full
    warn: Callable[[str], None]
    on_saved: Callable[[], None] = lambda: None
    # The keys and rows that `allow_changes` lets differ from the checkpoint: the old and the new value, by name.
    permitted_changes: Mapping[str, tuple[Any, Any]] = field(default_factory=dict)

    health: DivergenceMonitor = field(default_factory=DivergenceMonitor)
    unsaved: Record | None = None  # the last step's record, if that step has no checkpoint
    _write_more: WriteMore = lambda _: ()
    _restored: Checkpoint | None = None
    _reported_changes: set[str] = field(default_factory=set)
    _may_prune: bool = False
    _pending: Future[None] | None = None  # the save that is being written

    def check_starting_weights(self, checkpoint: Checkpoint) -> None:
        if checkpoint.record.starting_weights != self.policy.capabilities.starting_weights:
            raise UserError(
                f"policy.model_name={self.policy.config.model_name} has other weights than when the run of "
                f"{checkpoint.path} began. Put those back, or give another logger.log_dir."
            )

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the policy's weights and optimizer state."""
        record = checkpoint.record
        checkpoint.check_files(checkpoint.left_to_ranks, self.policy.checksums)
        self.policy.load(checkpoint.path / STATE, record.optimizer_steps, record.skipped_in_a_row)
        self._restored = checkpoint
        self._may_prune = are_comparable(record, self._record(record.step, record.data_position, {}))

    def changes(self) -> Iterator[tuple[int, str, Any, Any]]:
        """Yield (first step, name, old value, new value) once for each difference from the restored checkpoint.

        Raises unless the change is allowed. A module imported inside a reward function shows only after a call.
        """
        if not self._restored:
            return
        digests = self.identity.digests()
        self.identity.check_unchanged(self._restored, self.config, digests)
        record = self._restored.record
        earlier = dict(dotted(record.config)) | record.digests
        keys = {key: value for key, value in dotted(self.identity.config) if key in TUNABLE}
        values = {name: (earlier.get(name, now), now) for name, now in (keys | digests).items()}
        for name, (was, now) in {**values, **self.permitted_changes}.items():
            if was != now and name not in self._reported_changes:
                self._reported_changes.add(name)
                yield record.step + 1, name, was, now

    def note_step(
        self, step: int, data_position: int, metrics: Metrics, write_more: WriteMore, unseeded_samples: int
    ) -> None:
        """Remember what a checkpoint of this step would record. `write_more` adds further files to its folder."""
        self.health.add(step, metrics)
        if self.config.enabled:
            self.unsaved = replace(self._record(step, data_position, metrics), unseeded_samples=unseeded_samples)
        self._write_more = write_more

    def poll_save(self) -> None:
        """Raise if the last save has failed. If it succeeded, prune, now that a later step has used its weights."""
        if self._pending and self._pending.done():
            self.wait()
        self._prune_if_due()

    @contextmanager
    def saving(self) -> Iterator[Callable[[Metrics], float]]:
        """Begin to save the unsaved step. Writing goes on after the block; the checkpoint appears once it is whole.

        The block validates, and then calls the function that it is given with the step's metrics, which the checkpoint
        is ranked by. That function returns for how many seconds the save has held up training.
        """
        start = time.perf_counter()
        late_metrics: dict[str, float | None] = {}
        self.wait()
        self._prune_if_due()
        record = self.unsaved
        assert record is not None
        self.unsaved = None

        def add_metrics(metrics: Metrics) -> float:
            late_metrics.update(_storable(metrics))
            return seconds

        with self._writing():
            partial = folders.begin(self.folder, record.step)
        with self._writing(partial):
            unfinished = self._write_more(partial)
            self.policy.start_save(partial / STATE)
            self.write_model_files(partial / MODEL_FILES)
        seconds = time.perf_counter() - start
        with self._writing(partial, is_logged=True):
            yield add_metrics
        record = replace(record, metrics=record.metrics | late_metrics)
        thread = ThreadPoolExecutor(1)
        self._pending = thread.submit(self._finish, partial, record, unfinished)
        thread.shutdown(wait=False)

    def wait(self) -> None:
        """Wait until the checkpoint that is being written is whole. Raises if it could not be written."""
        if pending := self._pending:
            self._pending = None
            pending.result()
            self._may_prune = True

    def prune(self, sound_step: int) -> None:
        """Delete the checkpoints that are not to be kept. None is deleted while gradients are not finite."""
        if self.config.enabled and not self.policy.skipped_in_a_row:
            self._may_prune = False
            try:
                prune(self.folder, self.config, self.warn, sound_step)
            except OSError as error:
                self.warn(f"Cannot delete old checkpoints in {self.folder} ({type(error).__name__}: {error.strerror}).")

    def quarantine_diverged(self) -> str:
        """Set aside the diverged checkpoints saved since the (re)start. Return a sentence on where a rerun resumes."""
        kept = []
        resumed_step = self._restored.record.step if self._restored else 0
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

    def _finish(self, partial: Path, record: Record, unfinished: Sequence[Callable[[], None]]) -> None:
        with self._writing(partial, is_logged=True):
            for finish in unfinished:
                finish()
            written = self.policy.finish_save(partial / STATE)
            folders.seal(partial, record, {f"{STATE}/{name}": checksum for name, checksum in written.items()})
            folders.publish(partial, record.step)
        self.on_saved()

    @contextmanager
    def _writing(self, partial: Path | None = None, is_logged: bool = False) -> Iterator[None]:
        """If the block fails, free the `partial` folder's disk space, and turn an OSError into a UserError."""
        try:
            yield
        except BaseException as error:
            if partial:
                folders.abandon(partial, is_logged)
            if not isinstance(error, OSError):
                raise
            raise UserError(
                f"Cannot write the checkpoint in {self.folder} ({str(error).rstrip('.')}). "
                f"{self._about_disk_space()} Earlier checkpoints are intact."
            ) from error

    def _about_disk_space(self) -> str:
        folder = self.folder.resolve()
        disk = next(path for path in (folder, *folder.parents) if os.path.ismount(path))
        free = shutil.disk_usage(disk).free
        return (
            f"It needs about {_bytes(self.estimate_bytes())}, and the disk at {disk} has {_bytes(free)} free. "
            "Make room, or move the folder and set checkpointing.checkpoint_dir."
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
            data_settings_digest=self.identity.data_settings_digest,
            validation_digest=self.identity.validation_digest,
            ranked_by=str(self.config.metric_name),
            higher_is_better=bool(self.config.higher_is_better),
        )


def _storable(metrics: Metrics) -> dict[str, float | None]:
    return {name: finite(value) for name, value in metrics.items()}


def _bytes(count: int) -> str:
    unit, size = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20)
    return f"{count / size:,.1f} {unit}"
