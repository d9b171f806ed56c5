"""Keeping validation rows apart from training rows.

A row's fingerprint is a hash of what the model gets from it, so rows that differ only in an id are duplicates.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_rl.data.order import Subset
from nemo_rl.errors import UserError

type Fingerprints = NDArray[np.uint64]

ALLOW_OVERLAP = "To validate on training rows, set data.allow_validation_overlap=true."


def hold_out[T](rows: Sequence[T], size: float) -> tuple[Sequence[T], Sequence[T]]:
    """Training and validation rows. The choice ignores the run's seed, so that runs can be compared."""
    count, mixed = _count(size, len(rows)), _mixed(rows)
    return mixed[count:], mixed[:count]


def has_duplicates(fingerprints: Fingerprints) -> bool:
    return len(np.unique(fingerprints)) < len(fingerprints)


def hold_out_groups[T](rows: Sequence[T], size: float, fingerprints: Fingerprints) -> tuple[Sequence[T], Sequence[T]]:
    """As `hold_out`, but all copies of a row go to one side. That may leave fewer validation rows than `size`.

    If every row has more copies than `size`, the row with the fewest is held out.
    """
    room = _count(size, len(rows))
    _, group_of, copies = np.unique(fingerprints, return_inverse=True, return_counts=True)
    if len(copies) == 1:
        raise UserError(
            f"All {len(rows):,} rows of data.train are the same, so data.train.split_validation_size can hold none out "
            f"of training. {ALLOW_OVERLAP}"
        )
    is_held, fewest = np.zeros(len(copies), bool), copies.min()
    room = max(room, fewest)
    for position in _mixed(range(len(rows))):
        group = group_of[position]
        if not is_held[group] and copies[group] <= room:
            is_held[group] = True
            room -= copies[group]
        if room < fewest:
            break
    return Subset(rows, np.flatnonzero(~is_held[group_of])), Subset(rows, np.flatnonzero(is_held[group_of]))


def without_training_rows[T](
    rows: Sequence[T], fingerprints: Fingerprints, trained: Fingerprints, name: str
) -> Sequence[T]:
    """The validation rows that are not also training rows. `name` is their source's."""
    unseen = np.flatnonzero(~np.isin(fingerprints, trained))
    if not len(unseen):
        raise UserError(
            f"All {len(rows):,} rows of data.validation ({name}) are also in data.train, so none is left to validate "
            f"on. Take them out of the training data. {ALLOW_OVERLAP}"
        )
    return Subset(rows, unseen)


def _count(size: float, rows: int) -> int:
    count = int(size) if size >= 1 else max(1, round(size * rows))
    if count >= rows:
        raise UserError(f"data.train.split_validation_size={size:g} leaves none of {rows} rows to train on. Lower it.")
    return count


def _mixed[T](rows: Sequence[T]) -> Sequence[T]:
    """Resumed runs rely on this order, so it must never change."""
    return Subset(rows, range(len(rows)), key="held out")
