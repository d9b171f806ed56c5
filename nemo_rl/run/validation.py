"""Which rows a job validates or evaluates on."""

from collections.abc import Sequence

from nemo_rl.config import Job
from nemo_rl.data.order import Subset

DEFAULT_VALIDATION_ROWS = 256


def validation_rows[T](job: Job, rows: Sequence[T]) -> Sequence[T]:
    """Validation interrupts training, so by default it is capped, unless the user has sized a hold-out for it."""
    default = None if job.data.train.split_validation_size else DEFAULT_VALIDATION_ROWS
    return _sample(rows, default if job.loop.max_val_samples == "auto" else job.loop.max_val_samples)


def evaluation_rows[T](job: Job, rows: Sequence[T]) -> Sequence[T]:
    """All of them, unless the user has set a limit."""
    return _sample(rows, None if job.loop.max_val_samples == "auto" else job.loop.max_val_samples)


def _sample[T](rows: Sequence[T], limit: int | None) -> Sequence[T]:
    """Random, because files are often sorted by source or difficulty; and the same in every run, whatever its seed."""
    if limit is None or len(rows) <= limit:
        return rows
    return Subset(rows, range(limit), key="validation")
