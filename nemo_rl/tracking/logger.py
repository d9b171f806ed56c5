"""One run's record: its folder, the terminal, W&B and TensorBoard."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from nemo_rl.base.secrets import redacted
from nemo_rl.errors import Stopped, UserError, first_line
from nemo_rl.rollouts.scores import Failure
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import EVENTS, EXPERT_LOAD, METRICS, RESCUE, ROLLOUTS, TENSORBOARD, RunFolder
from nemo_rl.tracking.samples import Sample, as_table, failure_report
from nemo_rl.tracking.terminal import Terminal
from nemo_rl.tracking.wandb_run import WandbRun

SAVED_SAMPLES_PER_STEP = 64
SHOW_SAMPLES_EVERY = 5


class RunLogger:
    def __init__(
        self, config: LoggerConfig, folder: RunFolder, run_config: Mapping[str, Any], steps: int, done: int = 0
    ) -> None:
        """`done` of the `steps` have been taken before."""
        self.config, self.folder, self._run_config = config, folder, redacted(run_config)
        self._warned: set[str] = set()
        self._tensorboard: Any = None
        self.terminal = Terminal(steps, done, (row for row in folder.read(METRICS) if done and row["step"] <= done))
        self.rewind(done)
        self._wandb = WandbRun(config.wandb, self._run_config, folder, self.alert) if config.wandb_enabled else None

    def __enter__(self) -> Self:
        self.terminal.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.terminal.stop()
        for name in (METRICS, EVENTS):
            self._append(name, [])
        self._close_tensorboard()
        if self._wandb:
            self._wandb.finish(failed=error_type not in (None, Stopped, SystemExit))
        if error_type is None:
            self.terminal.summarise(self.folder.path)

    def rewind(self, done: int) -> None:
        """The steps after `done` will be taken, perhaps again."""
        try:
            self.folder.begin(self._run_config, done)
        except OSError as error:
            raise UserError(
                f"Cannot write in {self.folder.path} ({first_line(error)}). Make room, or set logger.log_dir."
            ) from error
        if self.config.tensorboard_enabled:
            from torch.utils.tensorboard import SummaryWriter

            self._close_tensorboard()
            with self._using_tensorboard():
                self._tensorboard = SummaryWriter(str(self.folder.path / TENSORBOARD), purge_step=done and done + 1)

    def log(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample] = (), sync: bool = False) -> None:
        """With `sync`, the lines are on the disk when this returns. A log that fails is warned of, and ends nothing."""
        saved, shows = samples[:SAVED_SAMPLES_PER_STEP], step == 1 or step % SHOW_SAMPLES_EVERY == 0
        self._append(METRICS, [{"step": step, **metrics}], sync)
        self.store(step, saved, sync)
        if self._wandb:
            self._wandb.log(step, metrics, as_table(step, saved) if shows else [])
        if self._tensorboard:
            with self._using_tensorboard():
                for name, value in metrics.items():
                    self._tensorboard.add_scalar(name, value, step)
                if sync:
                    self._tensorboard.flush()
        self.terminal.show_step(step, metrics)
        if metrics.get("train/skipped_updates"):
            self.warn("The gradient was not finite, so the update was skipped; see train/skipped_updates.")
        if shows and self.config.num_samples_to_print:
            stride = max(1, len(samples) // self.config.num_samples_to_print)
            for sample in samples[::stride][: self.config.num_samples_to_print]:
                prompt = sample.prompt if isinstance(sample.prompt, str) else sample.prompt[-1]["content"]
                is_unscored = math.isnan(sample.reward) and not sample.failure
                self.terminal.show_sample(prompt, sample.completion, None if is_unscored else sample.reward)

    def store(self, step: int, samples: Iterable[Sample], sync: bool = False, **labels: str) -> None:
        self._append(ROLLOUTS, [{"step": step, **labels, **sample.fields} for sample in samples], sync)

    def store_expert_load(self, step: int, tokens: list[list[int]]) -> None:
        self._append(EXPERT_LOAD, [{"step": step, "tokens": tokens}] if tokens else [])

    def record_failure(self, step: int, failure: Failure, sample: Sample) -> None:
        """Show and store a failure with its traceback and its input, unless one of its kind has been."""
        if failure.kind not in self._warned:
            self._warned.add(failure.kind)
            self.terminal.say(failure_report(failure, sample), "yellow", keep="\n")
            name = "reward failed" if sample.failure or sample.messages is None else "episode fault"
            event = {"step": step, "event": name, **sample.fields, "failure": failure.cause}
            self._append(EVENTS, [event | {"traceback": failure.traceback}])

    def record_changes(self, changes: Iterable[tuple[int, str, Any, Any]]) -> None:
        """Each is something that shapes the updates, and is different from that step on."""
        for step, what, was, now in changes:
            self.alert(f"{what} has changed since the checkpoint, from {was} to {now}. {EVENTS} records that.")
            self._append(EVENTS, [{"step": step, "event": "changed", "what": what, "was": was, "now": now}])

    def record_discarded(self, step: int, rows: Sequence[str]) -> None:
        self._append(EVENTS, [{"step": step, "event": "discarded", "row": row} for row in rows])

    def record_rescue(self, step: int) -> None:
        self.terminal.say(f"Step {step} is saved, so no finished step is lost.")
        self._append(EVENTS, [{"step": step, "event": RESCUE}])

    def warn(self, message: str, topic: str | None = None) -> None:
        """Once per topic, or per message if it has none."""
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            self.alert(message)

    def alert(self, message: str) -> None:
        self.terminal.say(f"Warning: {message}", "yellow")

    def _append(self, name: str, records: Sequence[Mapping[str, Any]], sync: bool = False) -> None:
        try:
            self.folder.append(name, records, sync)
        except OSError as error:
            self.warn(f"Cannot write {self.folder.path / name} ({first_line(error)}). The run goes on.", name)

    @contextmanager
    def _using_tensorboard(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # whatever its writing thread raised
            self._tensorboard = None
            self.warn(f"TensorBoard failed ({first_line(error)}), and gets no more steps.")

    def _close_tensorboard(self) -> None:
        if self._tensorboard:
            with self._using_tensorboard():
                self._tensorboard.close()
