"""Which checkpoints a run keeps."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from nemo_rl.base.section import dotted
from nemo_rl.base.streams import warn
from nemo_rl.checkpoint.config import TUNABLE
from nemo_rl.checkpoint.folder import Checkpoint, delete, list_checkpoints

_RULE = ("checkpointing.keep_top_k", "checkpointing.metric_name", "checkpointing.higher_is_better", *TUNABLE)


def prune(
    folder: Path, keep: int | None, metric: str, higher_is_better: bool, report: Callable[[str], None] = warn
) -> None:
    """Keep the latest and the best `keep`. Those without the metric rank last, and in a tie the later wins.

    One is left alone if it is damaged, if someone has put files in it, or if it was saved under another rule for
    keeping or another rate, clip or KL weight.
    """

    def rule(checkpoint: Checkpoint) -> list[Any]:
        return list(map(dict(dotted(checkpoint.record.config)).get, _RULE))

    def merit(checkpoint: Checkpoint) -> tuple[bool, float, int]:
        value = checkpoint.record.metrics.get(metric)
        return value is not None, (value or 0) * (1 if higher_is_better else -1), checkpoint.record.step

    found = list_checkpoints(folder, report)
    found = [checkpoint for checkpoint in found if rule(checkpoint) == rule(found[-1])]
    for checkpoint in [] if keep is None else sorted(found, key=merit, reverse=True)[keep:]:
        if checkpoint is not found[-1] and checkpoint.is_as_saved():
            delete(checkpoint)
