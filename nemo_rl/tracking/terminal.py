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
        self._is_share = True  # a user's reward need not be 0 or 1

    def add(self, step: int, metrics: Mapping[str, Any]) -> bool:
        if (name := next((name for name in self._labels if metrics.get(name) is not None), None)) is None:
            return False
        self.label, self.ends = self._labels[name], dict([*list(self.ends.items())[:1], (step, metrics[name])])
        self._is_share &= bool(metrics.get("validation/accuracy_is_binary", 0 <= metrics[name] <= 1))
        return True

    def shown(self, step: int) -> str:
        if self.label == "accuracy" and self._is_share:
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
        self._failures = {"train": 0, "validation": 0}  # completions or episodes whose reward has failed
        for metrics in earlier:
            self._count_failures(metrics)
            self._training.add(metrics["step"], metrics)
            self._validation.add(metrics["step"], metrics)

    def start(self) -> None:
        if not self._progress.disable:
            self._progress.start()

    def say(self, text: str, style: str | None = None, keep: str = "") -> None:
        self._console.print(printable(text, keep), style=style)

    def show_step(self, step: int, metrics: Mapping[str, float]) -> None:
        status, self._step = "first step", step
        self._count_failures(metrics)
        if self._training.add(step, metrics):
            status = (
                f"{self._training.label} {self._training.shown(step)}{_failed(metrics, 'train')}  "
                f"{metrics['timing/train/total_step_time']:.1f} s/step  "
                f"{metrics['performance/tokens_per_sec_per_gpu']:,.0f} tokens/s"
            )
            if self._progress.disable:
                self.say(f"Step {step}/{self._steps}  {status}")
        self._progress.update(self._task, completed=step, description=status)
        if self._validation.add(step, metrics):
            headline = f"{self._validation.label} {self._validation.shown(step)}"
            if (reward := metrics.get("validation/reward")) not in (None, metrics.get("validation/accuracy")):
                headline += f", reward {reward:.2f}"
            self.say(f"Validation at step {step}: {headline}{_failed(metrics, 'validation')}", "cyan")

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
        if any(self._failures.values()):
            training, validation = self._failures.values()
            self.say(f"  Failures: {training:,} rewards failed in training, and {validation:,} in validation", "yellow")
        self.say(f"  Run folder: {folder}")

    def _count_failures(self, metrics: Mapping[str, Any]) -> None:
        for phase in self._failures:
            self._failures[phase] += int(metrics.get(f"{phase}/reward_failures") or 0)


def _failed(metrics: Mapping[str, float], phase: str) -> str:
    """A mean reward misleads without the count of failures beside it."""
    count = int(metrics.get(f"{phase}/reward_failures", 0))
    return f" ({count:,} failed)" if count else ""
