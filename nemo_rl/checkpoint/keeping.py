"""Which checkpoints a run keeps."""

import math
from collections.abc import Callable, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.checkpoint.config import REWARD_KEYS, TUNABLE, CheckpointingConfig
from nemo_rl.checkpoint.folder import Checkpoint, Record, delete, list_checkpoints

_RULES = (
    "checkpointing.keep_top_k",
    "checkpointing.metric_name",
    "checkpointing.higher_is_better",
    *TUNABLE,
    *REWARD_KEYS,
)
_SIGNS, _ACCURACY = ("train/loss", "train/grad_norm"), "validation/accuracy"
_REWARDS = (_ACCURACY, "validation/reward")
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


def are_comparable(first: Record, second: Record) -> bool:
    """Whether two checkpoints were trained, measured and kept under the same rules, so that they can be ranked."""
    configs = dict(dotted(first.config)), dict(dotted(second.config))
    return (
        all(configs[0].get(key) == configs[1].get(key) for key in _RULES)
        and all(second.digests.get(name, digest) == digest for name, digest in first.digests.items())
        and first.validation_digest == second.validation_digest
    )


def prune(folder: Path, config: CheckpointingConfig, report: Callable[[str], None], sound_step: int) -> None:
    """Keep the latest, the latest up to `sound_step`, and the best `keep_top_k`.

    Those without the metric rank last, and in a tie the later wins. One is left alone if it is damaged, if someone
    has put files in it, or if it is from before a change that `are_comparable` sees.
    """
    keep, metric = config.keep_top_k, str(config.metric_name)

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        metrics = checkpoint.record.metrics
        value = metrics.get(metric)
        signed = (value or 0) * (1 if config.higher_is_better else -1)
        # A mean over the few completions that were not left out must not outrank a whole validation.
        coverage = metrics.get("validation/accuracy_coverage") if metric == _ACCURACY else None
        # If nothing finished and was scored, the value is only a floor, which may be above every real reward.
        is_only_a_floor = metric in _REWARDS and (
            metrics.get("validation/reward_failure_rate") == 1 or metrics.get("validation/ended_by/finished") == 0
        )
        return (
            value is not None and not is_only_a_floor,
            signed - abs(signed) * (1 - (coverage or 1)),
            checkpoint.record.step,
        )

    newest_first = list_checkpoints(folder, report)[::-1]
    ranked = list(takewhile(lambda checkpoint: are_comparable(checkpoint.record, newest_first[0].record), newest_first))
    sound = [checkpoint for checkpoint in ranked if checkpoint.record.step <= sound_step]
    for checkpoint in [] if keep is None else sorted(ranked, key=merit, reverse=True)[keep:]:
        if checkpoint not in ranked[:1] + sound[:1] and checkpoint.is_as_saved():
            delete(checkpoint)
