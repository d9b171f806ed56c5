"""One run's record: its folder, the terminal and W&B."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

from nemo_rl.data.messages import Messages
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.config import LoggerConfig
from nemo_rl.tracking.folder import METRICS, ROLLOUTS, RunFolder
from nemo_rl.tracking.terminal import Terminal
from nemo_rl.tracking.wandb_run import WandbRun

SAVED_SAMPLES_PER_STEP = 64
PRINT_SAMPLES_EVERY = 5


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
        self.config, self.folder = config, folder
        try:
            folder.begin(run_config, done)
        except OSError as error:
            raise UserError(f"Cannot write in {folder.path} ({first_line(error)}).") from error
        self._warned: set[str] = set()
        # W&B may ask for a key, so it starts before the progress bar takes over the terminal.
        notes: list[str] = []
        self._wandb = (
            WandbRun(config.wandb, run_config, self.folder.path, notes.append) if config.wandb_enabled else None
        )
        self.terminal = Terminal(steps, done, folder.read(METRICS))
        for note in notes:
            self.warn("wandb", note)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.terminal.stop()
        if self._wandb:
            self._wandb.finish(failed=error_type is not None)
        if error_type is None:
            self.terminal.summarise(self.folder.path)

    def log(self, step: int, metrics: Mapping[str, float], samples: Sequence[Sample] = (), sync: bool = False) -> None:
        """With `sync`, the lines are on the disk when this returns."""
        self.folder.append(METRICS, [{"step": step, **metrics}], sync)
        self.folder.append(ROLLOUTS, [{"step": step, **asdict(s)} for s in samples[:SAVED_SAMPLES_PER_STEP]], sync)
        if self._wandb:
            self._wandb.log(step, metrics)
        self.terminal.show_step(step, metrics)
        if metrics.get("train/skipped_updates"):
            self.warn("gradient", "The gradient was not finite, so the update was skipped; see train/skipped_updates.")
        if samples and self.config.num_samples_to_print and (step == 1 or step % PRINT_SAMPLES_EVERY == 0):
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
