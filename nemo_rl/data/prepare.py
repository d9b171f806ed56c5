"""Preparing a job's training and validation rows: converting them through the cache, and keeping the two sets apart.

Rows are compared by their fingerprint, a hash of what the model gets from a row. So rows that differ only in a column
such as an id are duplicates.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from nemo_rl.data.cache import CachedRows, Fingerprints, Summary
from nemo_rl.data.config import DataConfig
from nemo_rl.data.converter import Converter
from nemo_rl.data.order import Subset
from nemo_rl.data.rows import MemoryRows
from nemo_rl.data.sources import open_train, open_validation
from nemo_rl.errors import UserError

_ALLOW_OVERLAP = "To validate on training rows, set data.allow_validation_overlap=true."


@dataclass(frozen=True)
class Prepared[T]:
    """A job's rows. `train` and `validation` are lazy: they read a row from the cache when it is indexed."""

    train: Sequence[T]
    validation: Sequence[T]
    summaries: dict[str, Summary]  # by config section: "data.train" and "data.validation"

    @property
    def longest(self) -> int:
        """The length, in tokens, of the longest sequence in either set."""
        return max((summary.longest for summary in self.summaries.values()), default=0)

    @property
    def columns(self) -> list[str]:
        """The names of all columns that any row has."""
        return list(dict.fromkeys(name for summary in self.summaries.values() for name in summary.columns))


def prepare[T](
    config: DataConfig,
    converter: Converter[T],
    train: bool = True,
    validation: bool = True,
    given: Mapping[str, MemoryRows] = {},
) -> Prepared[T]:
    """Read and convert a job's rows, or find them in the cache.

    Args:
        config: The `data` section.
        converter: Makes a `T` of each row.
        train: Whether training rows are needed. They are read anyway if the validation rows are held out of them.
        validation: Whether validation rows are needed.
        given: Rows that the caller gives as Python objects, by config section.

    Raises:
        UserError: A source cannot be read, has a row that is refused, or leaves no rows.
    """
    default_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo_rl")
    cache_dir = Path(config.cache_dir or default_cache).expanduser()
    held_out_size = config.train.split_validation_size
    keep_apart = not config.allow_validation_overlap

    train_rows: Sequence[T] = []
    validation_rows: Sequence[T] = []
    summaries = {}
    cached_train = None
    if train or held_out_size:
        train_source = open_train(config, given.get("data.train"), converter.reads_usual_columns)
        cached_train = CachedRows(train_source, converter, cache_dir)
        summaries["data.train"] = cached_train.summary
        if held_out_size:
            train_rows, validation_rows = _hold_out(cached_train, held_out_size, keep_apart)
        else:
            train_rows = cached_train.decoded()
    if not validation:
        return Prepared(train_rows, [], summaries)

    source = open_validation(config, given.get("data.validation"), converter.reads_usual_columns)
    if source:
        cached = CachedRows(source, converter, cache_dir)
        summaries["data.validation"] = cached.summary
        positions = None
        if cached_train is not None and keep_apart:
            positions = _positions_not_in_training(cached.fingerprints(), cached_train.fingerprints(), source.name)
            cached.summary.also_trained_on = len(cached) - len(positions)
        validation_rows = cached.decoded(positions)
    return Prepared(train_rows, validation_rows, summaries)


def _hold_out[T](cached: CachedRows[T], size: float, keep_apart: bool) -> tuple[Sequence[T], Sequence[T]]:
    """Split rows into those for training and for validation. `size` is `data.train.split_validation_size`.

    The choice ignores the run's seed, so that runs can be compared.
    """
    if keep_apart:
        fingerprints = cached.fingerprints()
        if len(np.unique(fingerprints)) < len(fingerprints):
            is_held_out = _hold_out_with_duplicates(fingerprints, size)
            return cached.decoded(np.flatnonzero(~is_held_out)), cached.decoded(np.flatnonzero(is_held_out))
    rows = _in_hold_out_order(cached.decoded())
    count = _held_out_count(size, len(rows))
    return rows[count:], rows[:count]


def _hold_out_with_duplicates(fingerprints: Fingerprints, size: float) -> np.ndarray:
    """Return a mask of the rows to hold out, which never separates a row from its duplicates.

    So it may hold out fewer rows than `size` asks for. If every group of duplicates is larger than that, one of the
    smallest groups is held out.
    """
    rows_to_fill = _held_out_count(size, len(fingerprints))
    _, group_of_row, group_sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    if len(group_sizes) == 1:
        raise UserError(
            f"All {len(fingerprints):,} rows of data.train are the same, so data.train.split_validation_size can hold "
            f"none out of training. {_ALLOW_OVERLAP}"
        )
    is_group_held_out = np.zeros(len(group_sizes), bool)
    smallest_group = group_sizes.min()
    rows_to_fill = max(rows_to_fill, smallest_group)
    for position in _in_hold_out_order(range(len(fingerprints))):
        group = group_of_row[position]
        if not is_group_held_out[group] and group_sizes[group] <= rows_to_fill:
            is_group_held_out[group] = True
            rows_to_fill -= group_sizes[group]
        if rows_to_fill < smallest_group:
            break
    return is_group_held_out[group_of_row]


def _positions_not_in_training(validation: Fingerprints, training: Fingerprints, source_name: str) -> np.ndarray:
    positions = np.flatnonzero(~np.isin(validation, training))
    if not len(positions):
        raise UserError(
            f"All {len(validation):,} rows of data.validation ({source_name}) are also in data.train, so none is left "
            f"to validate on. Take them out of the training data. {_ALLOW_OVERLAP}"
        )
    return positions


def _held_out_count(size: float, row_count: int) -> int:
    """Convert a number of rows, or a fraction of them, to a count."""
    count = int(size) if size >= 1 else max(1, round(size * row_count))
    if count >= row_count:
        raise UserError(
            f"data.train.split_validation_size={size:g} leaves none of {row_count} rows to train on. Lower it."
        )
    return count


def _in_hold_out_order[T](rows: Sequence[T]) -> Sequence[T]:
    """Shuffle rows; callers hold out the leading ones. Resumed runs rely on this order, so it must never change."""
    return Subset(rows, range(len(rows)), key="held out")
