"""Which checkpoints a run keeps."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.checkpoint.config import TUNABLE, CheckpointingConfig
from nemo_rl.checkpoint.folder import Checkpoint, delete, list_checkpoints

_RULE = ("checkpointing.keep_top_k", "checkpointing.metric_name", "checkpointing.higher_is_better", *TUNABLE)
_SIGNS, _ACCURACY = ("train/loss", "train/grad_norm"), "validation/accuracy"
MAX_LOSS_GROWTH, MAX_NORM_GROWTH = 3, 100  # over those of the first step that had a gradient


class Health:
    """Finds the last step whose weights were sound. That shows only in the loss and gradient of the step after it."""

    def __init__(self) -> None:
        self.sound_step, self.is_sound = 0, True
        self._limits: dict[str, float] = {}

    def add(self, step: int, metrics: Mapping[str, Any]) -> None:
        loss, norm = (math.nan if (own := metrics.get(name)) is None else abs(own) for name in _SIGNS)
        if not self._limits and 0 < norm < math.inf:
            self._limits = {"loss": MAX_LOSS_GROWTH * max(loss, 1), "norm": MAX_NORM_GROWTH * norm}
        self.is_sound = loss <= self._limits.get("loss", math.inf) and norm < self._limits.get("norm", math.inf)
        if self.is_sound:
            self.sound_step = step - 1


def prune(folder: Path, config: CheckpointingConfig, report: Callable[[str], None], sound_step: int) -> None:
    """Keep the latest, the latest up to `sound_step`, and the best `keep_top_k`.

    Those without the metric rank last, and in a tie the later wins.

    One is left alone if it is damaged, if someone has put files in it, or if it was saved under another rule for
    keeping or another rate, clip or KL weight.
    """
    keep, metric = config.keep_top_k, str(config.metric_name)

    def rule(checkpoint: Checkpoint) -> list[Any]:
        return list(map(dict(dotted(checkpoint.record.config)).get, _RULE))

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        value = checkpoint.record.metrics.get(metric)
        signed = (value or 0) * (1 if config.higher_is_better else -1)
        # A mean over the few rewards that did not fail must not outrank a whole validation.
        failed = checkpoint.record.metrics.get("validation/reward_failure_rate") if metric == _ACCURACY else 0
        return value is not None, signed - abs(signed) * (failed or 0), checkpoint.record.step

    found = list_checkpoints(folder, report)
    found = [checkpoint for checkpoint in found if rule(checkpoint) == rule(found[-1])]
    sound = [checkpoint for checkpoint in found if checkpoint.record.step <= sound_step]
    for checkpoint in [] if keep is None else sorted(found, key=merit, reverse=True)[keep:]:
        if checkpoint not in found[-1:] + sound[-1:] and checkpoint.is_as_saved():
            delete(checkpoint)
