"""Logging to Weights & Biases, from a thread, so that nothing it does can stop or block training."""

import json
import os
import secrets
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from nemo_rl.base.secrets import redacted
from nemo_rl.errors import UserError, first_line
from nemo_rl.tracking.config import WandbConfig
from nemo_rl.tracking.folder import METRICS, ROLLOUTS, WANDB, RunFolder

CONNECT_SECONDS, UPLOAD_SECONDS = 30, 60

type Table = Sequence[Mapping[str, Any]]


class WandbRun:
    """A folder has one W&B run, however often it is resumed. A step that is taken again is not sent again."""

    def __init__(
        self, config: WandbConfig, run_config: Mapping[str, Any], folder: RunFolder, warn: Callable[[str], None]
    ) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # it reports to a third party
        import wandb

        self._wandb: Any = wandb
        self._warn, self._file = warn, folder.path / WANDB
        self._id, self._last_step = secrets.token_hex(8), -1
        with suppress(OSError, ValueError, KeyError, TypeError):
            earlier = json.loads(self._file.read_bytes())
            self._id, self._last_step = str(earlier["id"]), int(earlier["last_step"])
        self._arguments = redacted(config.model_dump()) | {"name": config.name or folder.path.resolve().name}
        self._arguments |= {"config": dict(run_config), "dir": folder.path, "id": self._id, "allow_val_change": True}
        self._arguments["reinit"] = "create_new"  # the caller of `nemo_rl.train` may have a run of their own
        self._owns_service = "WANDB_SERVICE" not in os.environ
        try:
            self._settings = wandb.Settings(
                console="off",
                x_disable_meta=redacted(sys.argv) != sys.argv,  # W&B's metadata has the command line
                run_tags=tuple(redacted(config.tags)),
                project=config.project,
                init_timeout=CONNECT_SECONDS,
                finish_timeout=UPLOAD_SECONDS,
            )
        except (wandb.errors.UsageError, ValueError) as error:
            raise UserError(f"W&B refuses logger.wandb ({first_line(error)}).") from error

        self._steps: SimpleQueue[tuple[int, dict[str, Any], Table] | None] = SimpleQueue()
        self._failed = self._broken = False
        for row in folder.read(METRICS):  # any that an earlier run wrote down and did not get to send
            self.log(row.pop("step"), row)
        self._thread = threading.Thread(target=self._send_all, daemon=True)
        self._thread.start()

    def log(self, step: int, metrics: Mapping[str, float], rollouts: Table = ()) -> None:
        if not self._broken:
            self._steps.put((step, dict(metrics), rollouts))

    def finish(self, failed: bool) -> None:
        self._failed = failed
        self._steps.put(None)
        self._thread.join(CONNECT_SECONDS + UPLOAD_SECONDS)
        if self._thread.is_alive():
            self._warn("W&B has not taken everything. Upload the rest with `wandb sync`.")

    def _send_all(self) -> None:
        try:
            run = self._connect()
            if not (run.offline or run.disabled):  # the server knows what it has, which is nothing that went offline
                self._last_step = run.step - 1
            for step, metrics, rollouts in iter(self._steps.get, None):
                if step <= self._last_step:
                    continue
                self._remember(step)
                if rollouts:
                    self._send_table(run, step, rollouts)
                run.log(metrics, step=step, commit=True)
            run.finish(exit_code=int(self._failed))
        except Exception as error:
            self._broken = True
            self._warn(f"W&B failed ({first_line(error)}), and gets no more steps. {METRICS} has them all.")
        with suppress(Exception):
            self._end_service()

    def _send_table(self, run: Any, step: int, rollouts: Table) -> None:
        """An error here costs the table alone, and not the metrics."""
        try:
            table = self._wandb.Table(columns=list(rollouts[0]), data=[list(row.values()) for row in rollouts])
            run.log({"train/rollouts": table}, step=step, commit=False)
        except Exception as error:
            self._warn(f"W&B did not take the table of step {step} ({first_line(error)}). {ROLLOUTS} has its rows.")

    def _end_service(self) -> None:
        if self._owns_service:
            self._wandb.teardown()

    def _connect(self) -> Any:
        wandb, mode = self._wandb, self._wandb.setup().settings.mode
        if mode not in ("offline", "dryrun", "disabled"):
            try:
                if wandb.login(prompt=False, verify=False):
                    return wandb.init(**self._arguments, settings=self._settings, resume="allow")
                cause = "nobody is logged in"
            except wandb.errors.Error as error:
                cause = first_line(error)
            self._warn(f"W&B is not available ({cause}). Logging offline; upload later with `wandb sync`.")
            self._end_service()  # it would go on trying, and keep the run's id for itself
            mode = "offline"
        return wandb.init(**self._arguments, settings=self._settings, mode=mode)

    def _remember(self, step: int) -> None:
        self._last_step = step
        new = self._file.with_name(f".{WANDB}")
        with suppress(OSError):  # a full disk here need not keep the steps from the server
            new.write_text(json.dumps({"id": self._id, "last_step": step}))
            new.replace(self._file)
