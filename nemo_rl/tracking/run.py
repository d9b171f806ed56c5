"""One run's record: its folder, the terminal, W&B and TensorBoard."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from nemo_rl.data.messages import Messages
from nemo_rl.errors import Stopped, UserError, first_line
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import METRICS, ROLLOUTS, TENSORBOARD, RunFolder, finite
from nemo_rl.tracking.terminal import Terminal
from nemo_rl.tracking.wandb_run import WandbRun

SAVED_SAMPLES_PER_STEP = 64
SHOW_SAMPLES_EVERY = 5


@dataclass(frozen=True)
class Sample:
    group: int
    prompt: str | Messages
    completion: str
    reward: float


class Run:
    def __init__(
        self, config: LoggerConfig, folder: RunFolder, run_config: Mapping[str, Any], steps: int, done: int = 0
    ) -> None:
        """`done` of the `steps` have been taken before."""
        self.config, self.folder, self._run_config = config, folder, run_config
        self._warned: set[str] = set()
        self._tensorboard: Any = None
        self.rewind(done)
        self.terminal = Terminal(steps, done, folder.read(METRICS))
        self._wandb = WandbRun(config.wandb, run_config, folder, self.alert) if config.wandb_enabled else None

    def __enter__(self) -> Self:
        self.terminal.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.terminal.stop()
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.finish(failed=error_type not in (None, Stopped))
        if error_type is None:
            self.terminal.summarise(self.folder.path)

    def rewind(self, done: int) -> None:
        """The steps after `done` will be taken, perhaps again."""
        try:
            self.folder.begin(self._run_config, done)
            if self.config.tensorboard_enabled:
                from torch.utils.tensorboard import SummaryWriter

                if self._tensorboard:
                    self._tensorboard.close()
                self._tensorboard = SummaryWriter(str(self.folder.path / TENSORBOARD), purge_step=done and done + 1)
        except OSError as error:
            raise UserError(f"Cannot write in {self.folder.path} ({first_line(error)}).") from error

    def log(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample] = (), sync: bool = False) -> None:
        """With `sync`, the lines are on the disk when this returns."""
        saved, shows = samples[:SAVED_SAMPLES_PER_STEP], step == 1 or step % SHOW_SAMPLES_EVERY == 0
        self.folder.append(METRICS, [{"step": step, **metrics}], sync)
        self.folder.append(ROLLOUTS, [{"step": step, **asdict(sample)} for sample in saved], sync)
        if self._wandb:
            table = [[step, s.group, _as_text(s.prompt), s.completion, finite(s.reward)] for s in saved if shows]
            self._wandb.log(step, metrics, table)
        if self._tensorboard:
            for name, value in metrics.items():
                self._tensorboard.add_scalar(name, value, step)
            if sync:
                self._tensorboard.flush()
        self.terminal.show_step(step, metrics)
        if metrics.get("train/skipped_updates"):
            self.warn("gradient", "The gradient was not finite, so the update was skipped; see train/skipped_updates.")
        if shows and self.config.num_samples_to_print:
            stride = max(1, len(samples) // self.config.num_samples_to_print)
            for sample in samples[::stride][: self.config.num_samples_to_print]:
                prompt = sample.prompt if isinstance(sample.prompt, str) else sample.prompt[-1]["content"]
                self.terminal.show_sample(prompt, sample.completion, sample.reward)

    def warn(self, topic: str, message: str) -> None:
        """Once per topic."""
        if topic not in self._warned:
            self._warned.add(topic)
            self.alert(message)

    def alert(self, message: str) -> None:
        self.terminal.say(f"Warning: {message}", "yellow")


def _as_text(prompt: str | Messages) -> str:
    return prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False, default=str)
