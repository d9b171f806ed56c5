"""Logging to Weights & Biases."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.config import WandbConfig


class WandbRun:
    def __init__(
        self, config: WandbConfig, run_config: Mapping[str, Any], folder: Path, warn: Callable[[str], None]
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it reports to a third party
        import wandb

        arguments: dict[str, Any] = config.model_dump() | {"name": config.name or folder.resolve().name}
        arguments |= {"config": dict(run_config), "dir": folder}
        try:
            settings = wandb.Settings(console="off", run_tags=tuple(config.tags), project=config.project)
        except (wandb.errors.UsageError, ValueError) as error:
            raise UserError(f"W&B refuses logger.wandb ({first_line(error)}).") from error
        try:
            self._run = wandb.init(**arguments, settings=settings)
        except wandb.errors.Error as error:
            warn(f"W&B is not available ({first_line(error)}). Logging offline; upload later with `wandb sync`.")
            self._run = wandb.init(**arguments, settings=settings, mode="offline")

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        self._run.log(dict(metrics), step=step, commit=True)

    def finish(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
