"""What a run shows while it trains."""

import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from nemo_rl.base.streams import printable
from nemo_rl.tracking.samples import shorten

# A run's headline metrics are the first of each of these that it has.
_TRAINING = {"train/reward": "reward", "train/loss": "loss"}
_VALIDATION = {"validation/accuracy": "accuracy", "validation/val_loss": "loss", "validation/loss": "loss"}


class _Trend:
    """The first and the latest value of a headline metric."""

    def __init__(self, labels: Mapping[str, str]) -> None:
        self._labels, self.label = labels, ""
        self.ends: dict[int, float] = {}

    def add(self, step: int, metrics: Mapping[str, Any]) -> bool:
        if (name := next((name for name in self._labels if metrics.get(name) is not None), None)) is None:
            return False
        self.label, self.ends = self._labels[name], dict([*list(self.ends.items())[:1], (step, metrics[name])])
        return True

    def shown(self, step: int) -> str:
        # A user's reward need not be a share.
        if self.label == "accuracy" and all(0 <= value <= 1 for value in self.ends.values()):
            return f"{self.ends[step]:.1%}"
        return f"{self.ends[step]:.{3 if self.label == 'loss' else 2}f}"

    def __str__(self) -> str:
        return f"{self.label}: " + " → ".join(f"{self.shown(step)} at step {step}" for step in self.ends)


class Terminal:
    """A progress bar on a terminal; in a log file, a line per step."""

    def __init__(self, steps: int, done: int, earlier: Iterable[Mapping[str, Any]]) -> None:
        # Model output and file names are text, never markup.
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._progress = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            console=self._console,
            disable=not self._console.is_terminal,
            speed_estimate_period=3600,
            refresh_per_second=1,
        )
        self._task = self._progress.add_task("starting workers", total=steps, completed=done)
        self._steps, self._step = steps, done
        self._start = time.monotonic()
        self._training, self._validation, self._done = _Trend(_TRAINING), _Trend(_VALIDATION), done
        for metrics in earlier:
            self._training.add(metrics["step"], metrics)
            self._validation.add(metrics["step"], metrics)

    def start(self) -> None:
        if not self._progress.disable:
            self._progress.start()

    def say(self, text: str, style: str | None = None, keep: str = "") -> None:
        self._console.print(printable(text, keep), style=style)

    def show_step(self, step: int, metrics: Mapping[str, float]) -> None:
        status, self._step = "first step", step
        if self._training.add(step, metrics):
            status = (
                f"{self._training.label} {self._training.shown(step)}  "
                f"{metrics['timing/train/total_step_time']:.1f} s/step  "
                f"{metrics['performance/tokens_per_sec_per_gpu']:,.0f} tokens/s"
            )
            if self._progress.disable:
                self.say(f"Step {step}/{self._steps}  {status}")
        self._progress.update(self._task, completed=step, description=status)
        if self._validation.add(step, metrics):
            self.say(f"Validation at step {step}: {self._validation.label} {self._validation.shown(step)}", "cyan")

    def show_sample(self, prompt: str, completion: str, reward: float | None) -> None:
        earned = "" if reward is None else f"[reward {reward:g}] "
        self.say(f"  {earned}{shorten(prompt, 80)} → {shorten(completion, 160)}", "dim")

    def stop(self) -> None:
        if not self._progress.disable:
            self._progress.stop()

    def summarise(self, folder: Path) -> None:
        minutes, seconds = divmod(round(time.monotonic() - self._start), 60)
        self.say(f"Finished {self._step - self._done} steps in {minutes} min {seconds} s.", "bold")
        self.say(f"  Validation {self._validation if self._validation.ends else 'was off, or had no data'}")
        self.say(f"  Training {self._training}")
        self.say(f"  Run folder: {folder}")
