"""What a training loop works with."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor

from nemo_rl.algorithms.config import LoopConfig
from nemo_rl.batch import Batch
from nemo_rl.checkpoint.saver import Metrics, Saver
from nemo_rl.client.workers import Workers
from nemo_rl.data.order import Schedule
from nemo_rl.errors import Diverged, Stopped, WorkerLost, first_line
from nemo_rl.generation.sampler import Sampler
from nemo_rl.nn.sampling import Sampling
from nemo_rl.policy.driver import Policy
from nemo_rl.rollouts.scores import Failure
from nemo_rl.run.stopping import StopRequest
from nemo_rl.tracking.folder import SAVE_TIME, finite
from nemo_rl.tracking.logger import RunLogger
from nemo_rl.tracking.samples import Sample
from nemo_rl.tracking.timer import Timer


@dataclass
class Session:
    """It holds the models by role. Asking for one gives it the GPUs, and gives the sampler the newest weights."""

    config: LoopConfig
    schedule: Schedule[Any]
    run: RunLogger
    done: int  # the steps that have been taken, which is also the version of the weights
    _workers: Workers
    _policy: Policy
    _saver: Saver
    _stop_request: StopRequest
    _on_step: Callable[[dict[str, Any]], object]
    _will_restart: Callable[[], bool]  # whether the steps since the last checkpoint are taken again after a loss

    _teacher: Policy | None = None
    resumed_from: Path | None = None  # the checkpoint
    has_new_reward: bool = False  # whether the users' code, or another input of the reward, has changed since that
    timer: Timer = field(default_factory=Timer)
    step: int = 0  # the one that is being taken or validated
    _step_began: float = 0
    _sent_after: int | None = None  # the optimizer steps behind the sampler's weights, while it has any
    _validate: Callable[[], Metrics] = dict

    @property
    def policy(self) -> Policy:
        self._give_gpus_to_policy()
        return self._policy

    def reference(self, batch: Batch, sampling: Sampling) -> Tensor:
        """Logprobs under the model that the run started from, which lives in the policy's workers."""
        return self.policy.logprobs(batch, sampling, reference=True)

    @property
    def teacher(self) -> Policy:
        self._give_gpus_to_policy()
        assert self._teacher is not None
        return self._teacher

    @property
    def sampler(self) -> Sampler:
        if self._sent_after != self._policy.steps:
            self._sent_after = -1  # a refit that fails may leave the GPUs with the generator
            with self.timer("refit"):
                if self._workers.sync.shares_gpus and self._workers.teacher:
                    self._workers.teacher.call("offload", False)
                self._workers.sampler.refit(partial(self._workers.sync.to_generator, self.done))
            self._sent_after = self._policy.steps
        return self._workers.sampler

    def trainer_state(self) -> dict[str, Any]:
        """The run's progress, under the names of transformers' `TrainerState`."""
        steps, rows, position = len(self.schedule), len(self.schedule.rows), self.schedule.position
        epochs = {"epoch": position(self.done) / rows, "num_train_epochs": -(-position(steps) // rows)}
        return {"global_step": self.done, "max_steps": steps, **epochs}

    def steps(self, validate: Callable[[], Metrics]) -> Iterator[int]:
        """The steps that remain, counted from 1. The loop ends each with `finish_step`."""
        self._validate = validate
        if not self.done and (metrics := self._validation()):
            self.run.log(0, metrics)
            self._tell_caller(metrics)
        while self.done < len(self.schedule):
            # A refit that a validation has asked for serves this step too, and counts in its time.
            self.step, self._step_began = self.done + 1, time.perf_counter() - self.timer.seconds.get("refit", 0)
            yield self.step

    def finish_step(
        self, metrics: Metrics, samples: Iterable[Sample] = (), write_more: Callable[[Path], None] = lambda _: None
    ) -> Metrics:
        """Validate, save and log as the config says. Raises `Stopped` if the run has been asked to stop.

        `write_more` adds the loop's own files to a checkpoint of this step. Returns the metrics that were logged.
        """
        tokens = metrics["packing/real_tokens"] / self._policy.workers.size
        metrics = {**metrics, **self.timer.metrics(time.perf_counter() - self._step_began, tokens), SAVE_TIME: 0.0}
        self.run.record_changes(self._saver.changes())
        self.done, self.timer, saver, samples = self.step, Timer(), self._saver, list(samples)
        saver.note_step(self.step, self.schedule.position(self.step), metrics, write_more)
        is_last = self.step == len(self.schedule)
        if saver.unsaved and (is_last or self.step % saver.config.save_period == 0):
            metrics = self._save(metrics, self._validation, samples)
            if saver.config.keep_top_k and (name := saver.config.metric_name) not in metrics and not is_last:
                advice = "To keep the best, validate at every checkpointing.save_period."
                self.run.warn(f"Step {self.step} has no {name}, so it ranks below any that has. {advice}", "ranking")
        else:
            try:
                saver.poll_save()
                metrics |= self._validation()
            except Exception:
                self.run.log(self.step, metrics, samples)
                raise
            if saver.unsaved and self._stop_request():
                metrics = self._save(metrics, dict, samples)
            else:
                self.run.log(self.step, metrics, samples)
        if is_last:
            saver.wait()
            saver.prune(self.step if saver.health.is_sound else saver.health.sound_step)
        self._tell_caller(metrics)
        if not is_last and (stop := self._stop_request()):
            if saver.unsaved:  # the request came after the step was logged
                self._save_logged_step()
            saver.wait()
            raise Stopped(f"Stopped by {stop.cause}. Step {self.step} is saved.", stop.status, self.run.folder.path)
        return metrics

    def record_failure(self, failure: Failure, sample: Sample) -> None:
        self.run.record_failure(self.step, failure, sample)

    @contextmanager
    def keeping_work(self) -> Iterator[None]:
        """If the block fails, see to it that the run can go on from its last good step."""
        try:
            yield
            self._saver.wait()
        except BaseException as error:  # which includes the caller's sys.exit() in `on_step`
            if self._stop_request.is_urgent:
                raise
            try:
                self._saver.wait()
            except Exception as failure:  # the first error is the one to raise
                if not isinstance(failure, WorkerLost):
                    self.run.alert(str(failure))
            if isinstance(error, Diverged):
                raise Diverged(f"{error} {self._saver.quarantine_diverged()}") from error
            if not self._is_mended_by_restart(error):
                self._rescue()
            raise

    def _give_gpus_to_policy(self) -> None:
        if self._workers.sync.shares_gpus and self._sent_after is not None:
            with self.timer("refit"):
                self._workers.sync.to_policy()
                if self._workers.teacher:
                    self._workers.teacher.call("onload")
            self._sent_after = None

    def _validation(self) -> Metrics:
        return self._validate() if self.config.validates_at(self.step, len(self.schedule)) else {}

    def _save(self, metrics: Metrics, validate: Callable[[], Metrics], samples: Sequence[Sample]) -> dict[str, float]:
        """The save begins before the validation, which may fail in a way that leaves the policy unable to begin one."""
        failure = None
        with ExitStack() as stack:
            try:
                self._give_gpus_to_policy()
                finish = stack.enter_context(self._saver.saving())
            except Exception:
                if self._saver.unsaved:  # the save before has failed, and this step may yet be rescued
                    self.run.log(self.step, metrics, samples)
                raise
            try:
                metrics = {**metrics, **validate()}
            except Exception as error:
                if self._is_mended_by_restart(error):
                    raise
                failure = error
            metrics = {**metrics, SAVE_TIME: finish(metrics)}
            # Logged before the checkpoint appears, so that no resumed run lacks this line.
            self.run.log(self.step, metrics, samples, sync=True)
        if failure:
            self._saver.wait()
            self.run.alert(f"The validation failed. Step {self.step} is saved.")
            raise failure
        return metrics

    def _rescue(self) -> None:
        """Save the last finished step, unless the next update has begun."""
        try:
            if (
                (record := self._saver.unsaved)
                and self._policy.steps == record.optimizer_steps
                and self.policy.recover()
            ):
                self._save_logged_step()
        except Exception as error:  # the first error is the one to raise
            self.run.alert(f"Step {self.done} could not be saved ({first_line(error)}).")

    def _save_logged_step(self) -> None:
        """Its line in the log does not show the save, so an event does."""
        self._give_gpus_to_policy()
        with self._saver.saving() as finish:
            finish({})
        self._saver.wait()
        self.run.record_rescue(self.done)

    def _is_mended_by_restart(self, error: BaseException) -> bool:
        return isinstance(error, WorkerLost) and self._will_restart()

    def _tell_caller(self, metrics: Mapping[str, float]) -> None:
        self._on_step({"step": self.step, **{name: finite(value) for name, value in metrics.items()}})
