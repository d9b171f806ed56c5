"""Ending a step: its checkpoint, if one is due, and its line in the run's record."""

import os
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.checkpoint.config import TUNABLE, CheckpointingConfig
from nemo_rl.checkpoint.folder import (
    MODEL_FILES,
    SET_ASIDE,
    STATE,
    Checkpoint,
    Record,
    list_checkpoints,
    seal,
    set_aside,
    staged,
)
from nemo_rl.checkpoint.keeping import prune
from nemo_rl.checkpoint.stopping import StopRequest
from nemo_rl.data.order import Schedule
from nemo_rl.errors import Diverged, OutOfMemory, Stopped, UserError, WorkerLost, first_line
from nemo_rl.policy.driver import Policy
from nemo_rl.tracking.folder import SAVE_TIME, finite
from nemo_rl.tracking.run import Run, Sample

type Metrics = Mapping[str, float]


@dataclass(frozen=True)
class Identity:
    """What makes a run the same run."""

    algorithm: str
    config: dict[str, Any]
    data_digest: str
    tokenizer: str
    reward_code: Callable[[], dict[str, str]] = dict  # it grows when a reward imports a module


@dataclass
class Saver:
    config: CheckpointingConfig  # with its metric filled in
    folder: Path
    identity: Identity
    policy: Policy
    schedule: Schedule[Any]
    run: Run
    write_model_files: Callable[[Path], None]
    reclaim: Callable[[], None]  # readies the policy, which may share the generator's GPUs
    stop_request: StopRequest
    size: Callable[[], int]  # about the bytes of a checkpoint
    will_restart: bool  # whether the steps since the last checkpoint are taken again if a worker is lost

    _resumed_step: int = 0
    _earlier_code: dict[str, str] = field(default_factory=dict)
    _unsaved: Record | None = None  # of the last step, if it has no checkpoint
    _may_prune: bool = False

    def restore(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.record
        if record.starting_weights != self.policy.capabilities.starting_weights:
            raise UserError(
                f"policy.model_name={self.policy.config.model_name} has other weights than when the run of "
                f"{checkpoint.path} began. Put those back, or give another logger.log_dir."
            )
        self.policy.load(checkpoint.path / STATE, record.optimizer_steps, record.skipped_in_a_row)
        self._resumed_step, self._earlier_code, self._may_prune = record.step, dict(record.reward_code), True
        then, now = dict(dotted(record.config)), dict(dotted(self.identity.config))
        for key in TUNABLE:
            if then.get(key) != now.get(key):
                self.run.record_change(record.step + 1, key, then.get(key), now.get(key))
        self._compare_reward_code()

    def finish_step(
        self, step: int, metrics: Metrics, validate: Callable[[], Metrics], samples: Sequence[Sample] = ()
    ) -> None:
        """Raises `Stopped` if the run has been asked to stop."""
        config, is_last = self.config, step == len(self.schedule)
        self._compare_reward_code()
        # Weights that have blown up show only in the next gradient, so earlier checkpoints stay until that is seen.
        if self._may_prune and not self.policy.skipped_in_a_row:
            self._prune()
        self._unsaved = record = self._record(step, metrics) if config.enabled else None
        if record and (is_last or step % config.save_period == 0):
            metrics = self._save(record, metrics, validate, samples)
        else:
            metrics = {**metrics, SAVE_TIME: 0.0}
            try:
                metrics |= validate()
            except Exception:
                self.run.log(step, metrics, samples)
                raise
            if not (record and self.stop_request()):
                self.run.log(step, metrics, samples)
                return
            self._save(record, metrics, dict, samples)
        if is_last and not self.policy.skipped_in_a_row:
            self._prune()
        if not is_last and (stop := self.stop_request()):
            raise Stopped(f"Stopped by {stop.cause}. Step {step} is saved.", stop.status, self.run.folder.path)
        if config.keep_top_k and config.metric_name not in metrics and not is_last:
            self.run.warn(
                "ranking",
                f"Step {step} has no {config.metric_name}, so its checkpoint ranks below any that has. To keep the "
                "best, validate at every checkpointing.save_period.",
            )

    @contextmanager
    def keeping_work(self) -> Iterator[None]:
        """If the block fails, see to it that the run can go on from its last good step."""
        try:
            yield
        except Diverged as error:
            raise Diverged(f"{error} {self._fall_back()}") from error
        except Exception as error:
            if self._unsaved and not (isinstance(error, WorkerLost) and self.will_restart):
                self._rescue(self._unsaved)
            raise

    def _save(
        self, record: Record, metrics: Metrics, validate: Callable[[], Metrics], samples: Sequence[Sample]
    ) -> Metrics:
        """The tensors are written before the validation, which may fail in a way that leaves the policy unable to."""
        self._unsaved, failure = None, None
        with self._writing(record.step) as (partial, written, seconds):
            try:
                metrics = {**metrics, **validate()}
            except Exception as error:
                if isinstance(error, WorkerLost) and self.will_restart:
                    raise
                failure = error
            start = time.perf_counter()
            seal(partial, replace(record, metrics=_storable(metrics)), written)
            # Logged before the checkpoint appears, so that no resumed run lacks this line.
            seconds += time.perf_counter() - start
            self.run.log(record.step, {**metrics, SAVE_TIME: seconds}, samples, sync=True)
        if failure:
            self.run.alert(f"The validation failed. Step {record.step} is saved.")
            raise failure
        return metrics

    def _rescue(self, record: Record) -> None:
        try:
            if self.policy.steps == record.optimizer_steps and self.policy.recover():
                with self._writing(record.step) as (partial, written, _):
                    seal(partial, record, written)
                self.run.record_rescue(record.step)
        except Exception as error:  # the first error is the one to raise
            self.run.alert(f"Step {record.step} could not be saved ({first_line(error)}).")

    @contextmanager
    def _writing(self, step: int) -> Iterator[tuple[Path, dict[str, str], float]]:
        """A folder with the tensors and the model's files, the checksums of the first, and the seconds they took."""
        start = time.perf_counter()
        self.reclaim()
        try:
            with staged(self.folder, step) as partial:
                try:
                    written = self.policy.save(partial / STATE)
                except UserError as error:
                    raise error if isinstance(error, WorkerLost | OutOfMemory) else OSError(error) from error
                self.write_model_files(partial / MODEL_FILES)
                yield partial, {f"{STATE}/{name}": own for name, own in written.items()}, time.perf_counter() - start
        except OSError as error:
            raise UserError(
                f"Cannot write the checkpoint in {self.folder} ({str(error).rstrip('.')}). {self._room()} Earlier "
                "checkpoints are intact."
            ) from error
        self._may_prune = True

    def _room(self) -> str:
        folder = self.folder.resolve()
        disk = next(path for path in (folder, *folder.parents) if os.path.ismount(path))
        return (
            f"It needs about {_bytes(self.size())}, and the disk at {disk} has {_bytes(shutil.disk_usage(disk).free)} "
            "free. Make room, or move the folder and set checkpointing.checkpoint_dir."
        )

    def _prune(self) -> None:
        config, self._may_prune = self.config, False
        try:
            if config.enabled:
                ranking = config.keep_top_k, str(config.metric_name), bool(config.higher_is_better)
                prune(self.folder, *ranking, report=lambda message: self.run.warn(message, message))
        except OSError as error:
            self.run.warn("prune", f"Cannot delete old checkpoints in {self.folder} ({first_line(error)}).")

    def _fall_back(self) -> str:
        """Set aside what this start has saved since the last finite gradient, and say where a rerun begins."""
        last_finite, kept = self.policy.steps - self.policy.skipped_in_a_row, []
        for checkpoint in list_checkpoints(self.folder, lambda _: None):
            if checkpoint.record.optimizer_steps >= last_finite and checkpoint.record.step > self._resumed_step:
                set_aside(checkpoint.path)
                self.run.alert(f"{checkpoint.path.name} has the weights that diverged. It is now in {SET_ASIDE}/.")
            else:
                kept.append(checkpoint.path)
        if not kept:
            return "There is no checkpoint from before that."
        earlier = f", or from {kept[-2].name} if you move that away" if kept[1:] else ""
        return f"With another rate, clip or KL weight, the same command goes on from {kept[-1]}{earlier}."

    def _compare_reward_code(self) -> None:
        for name, digest in self.identity.reward_code().items() if self._earlier_code else ():
            if (earlier := self._earlier_code.pop(name, digest)) != digest:
                self.run.record_change(self._resumed_step + 1, f"env.reward's code in {name}", earlier, digest)

    def _record(self, step: int, metrics: Metrics) -> Record:
        return Record(
            step=step,
            algorithm=self.identity.algorithm,
            config=self.identity.config,
            metrics=_storable(metrics),
            data_digest=self.identity.data_digest,
            tokenizer=self.identity.tokenizer,
            data_position=self.schedule.position(step),
            optimizer_steps=self.policy.steps,
            skipped_in_a_row=self.policy.skipped_in_a_row,
            starting_model=self.policy.config.model_name,
            starting_weights=self.policy.capabilities.starting_weights,
            reward_code=self._earlier_code | self.identity.reward_code(),
        )


def _storable(metrics: Metrics) -> dict[str, float | None]:
    return {name: finite(value) for name, value in metrics.items()}


def _bytes(count: int) -> str:
    unit, size = ("GiB", 2**30) if count >= 2**30 else ("MiB", 2**20)
    return f"{count / size:,.1f} {unit}"
