"""Ending a step: its checkpoint, if one is due, and its line in the run's record."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_rl.checkpoint.config import CheckpointingConfig
from nemo_rl.checkpoint.folder import MODEL_FILES, STATE, Checkpoint, Record, prune, seal, staged
from nemo_rl.checkpoint.stopping import StopRequest
from nemo_rl.data.order import Schedule
from nemo_rl.errors import Stopped, UserError, first_line
from nemo_rl.policy.driver import Policy
from nemo_rl.tracking.folder import finite
from nemo_rl.tracking.run import Run, Sample

_TIME = "timing/train/checkpointing"


@dataclass(frozen=True)
class Identity:
    """What makes a run the same run."""

    algorithm: str
    config: dict[str, Any]
    data_digest: str
    tokenizer: str


@dataclass(frozen=True)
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

    def restore(self, checkpoint: Checkpoint) -> None:
        record = checkpoint.record
        if record.starting_weights != self.policy.capabilities.starting_weights:
            raise UserError(
                f"policy.model_name={self.policy.config.model_name} has other weights than when the run of "
                f"{checkpoint.path} began. Put those back, or give another logger.log_dir."
            )
        self.policy.load(checkpoint.path / STATE, record.optimizer_steps, record.skipped_in_a_row)

    def finish_step(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample] = ()) -> None:
        """Raises `Stopped` if the run has been asked to stop."""
        config, is_last = self.config, step == len(self.schedule)
        if not config.enabled or not (is_last or step % config.save_period == 0 or self.stop_request()):
            self.run.log(step, {**metrics, _TIME: 0.0}, samples)
            return
        self._save(step, metrics, samples)
        if not is_last and (stop := self.stop_request()):
            raise Stopped(f"Stopped by {stop.cause}. Step {step} is saved.", stop.status, self.run.folder.path)
        if config.keep_top_k and config.metric_name not in metrics and not is_last:
            self.run.warn(
                "ranking",
                f"Step {step} has no {config.metric_name}, so its checkpoint ranks below any that has. To keep the "
                "best, validate at every checkpointing.save_period.",
            )

    def _save(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample]) -> None:
        config = self.config
        start = time.perf_counter()
        self.reclaim()
        try:
            with staged(self.folder, step) as partial:
                self.policy.save(partial / STATE)
                self.write_model_files(partial / MODEL_FILES)
                seal(partial, self._record(step, metrics))
                # Logged before the checkpoint appears, so that no resumed run lacks this line.
                self.run.log(step, {**metrics, _TIME: time.perf_counter() - start}, samples, sync=True)
            prune(self.folder, config.keep_top_k, str(config.metric_name), bool(config.higher_is_better))
        except OSError as error:
            raise UserError(
                f"Cannot write the checkpoint in {self.folder} ({first_line(error)}). Earlier ones are intact."
            ) from error

    def _record(self, step: int, metrics: Mapping[str, float]) -> Record:
        return Record(
            step=step,
            algorithm=self.identity.algorithm,
            config=self.identity.config,
            metrics={name: finite(value) for name, value in metrics.items()},
            data_digest=self.identity.data_digest,
            tokenizer=self.identity.tokenizer,
            data_position=self.schedule.position(step),
            optimizer_steps=self.policy.steps,
            skipped_in_a_row=self.policy.skipped_in_a_row,
            starting_model=self.policy.config.model_name,
            starting_weights=self.policy.capabilities.starting_weights,
        )
