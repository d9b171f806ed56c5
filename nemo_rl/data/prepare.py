"""Preparing a job's training and validation rows: converting them through the cache, and keeping the two apart.

Rows are compared by a hash of what the model gets from them. So rows that differ only in a column such as an id are
duplicates. Sets with different settings make different tokens of one row, so their rows are also compared by content.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from nemo_rl.base import checksums
from nemo_rl.data.cache import CONTENT, IDENTITY, CachedRows, Fingerprints, Summary
from nemo_rl.data.config import DataConfig
from nemo_rl.data.converter import Converter
from nemo_rl.data.order import Concatenation, Subset
from nemo_rl.data.sets import DataSet, held_out_size, training_sets, validation_sets
from nemo_rl.data.sources import UserData, cache_folder, open_source
from nemo_rl.errors import UserError, nearest

_SAMPLE_ROWS = 16
ALLOW_OVERLAP = "To validate on training rows, set data.allow_validation_overlap=true."


@dataclass(frozen=True)
class PreparedSet[T]:
    """The rows of one data set. `rows` is lazy: it reads a row from the cache when it is indexed."""

    dataset: DataSet
    rows: Sequence[T]
    summary: Summary  # of its source. Held-out rows share it with their training set
    split: "Split[T] | None" = None  # only of a training set


@dataclass(frozen=True)
class Prepared[T]:
    """A job's rows."""

    training_sets: list[PreparedSet[T]]
    validation_sets: list[PreparedSet[T]]

    @property
    def train(self) -> Sequence[T]:
        """The rows of all training sets, one set after the other."""
        return Concatenation([prepared.rows for prepared in self.training_sets])

    @property
    def validation(self) -> Sequence[T]:
        """The rows of all validation sets, one set after the other."""
        return Concatenation([prepared.rows for prepared in self.validation_sets])

    @property
    def sets(self) -> list[PreparedSet[T]]:
        return [*self.training_sets, *self.validation_sets]

    @property
    def summaries(self) -> dict[str, Summary]:
        """The summary of each source, by its section in the config."""
        return {prepared.dataset.section: prepared.summary for prepared in self.sets}

    @property
    def longest(self) -> int:
        """The length, in tokens, of the longest sequence in any set."""
        return max((summary.longest for summary in self.summaries.values()), default=0)


def sets_to_read(config: DataConfig, train: bool, validation: bool) -> tuple[list[DataSet], list[DataSet]]:
    """The training sets and the validation sets that `prepare` reads, given its arguments of the same names."""
    training = training_sets(config)
    # Held-out rows come from one training set, and depend on the others, which may have copies of them.
    needs_training_sets = train or any(map(held_out_size, training))
    return training if needs_training_sets else [], validation_sets(config) if validation else []


def prepare[T](
    config: DataConfig,
    converter_of: Callable[[DataSet], Converter[T]],
    train: bool = True,
    validation: bool = True,
    objects: UserData | None = None,
) -> Prepared[T]:
    """Read and convert a job's rows, or find them in the cache.

    Args:
        config: The `data` section.
        converter_of: Returns the converter that makes a `T` of each row of a set.
        train: Whether training rows are needed. They are read anyway if validation rows are held out of them.
        validation: Whether validation rows are needed.
        objects: The rows that the caller gives as Python objects, and the loaded processors.

    Raises:
        UserError: A source cannot be read, has a row that is refused, or leaves no rows.
    """

    training, validating = sets_to_read(config, train, validation)
    converters = {dataset.section: converter_of(dataset) for dataset in (*training, *validating)}

    def read(dataset: DataSet) -> CachedRows[T]:
        converter = converters[dataset.section]
        source = open_source(config, dataset, objects, converter.reads_usual_columns)
        image_key = dataset.source.image_key
        key = f"{dataset.section}.image_key={image_key}"
        if image_key and not converter.model_takes_images:
            raise UserError(f"{key} would be ignored, as the policy reads only text. Choose an image-text model.")
        cached = CachedRows(source, converter, cache_folder(config))
        columns = cached.summary.columns
        if image_key and image_key.strip().lower() not in (name.strip().lower() for name in columns):
            raise UserError(f"{key} names no column of {source.name}. Did you mean {nearest(image_key, columns)}?")
        return cached

    keep_apart = not config.allow_validation_overlap
    splits = {dataset.section: Split(dataset, read(dataset), keep_apart) for dataset in training}
    prepared_training = [
        PreparedSet(dataset, split.train, split.cached.summary, split)
        for dataset, split in zip(training, splits.values(), strict=True)
    ]

    trained_on = None
    has_other_sources = len(training) > 1 or any(dataset.role != "held out" for dataset in validating)
    if keep_apart and training and validating and has_other_sources:
        fingerprints = np.concatenate([split.training_fingerprints() for split in splits.values()])
        templates = {dataset.setting("prompt_template") for dataset in (*training, *validating)}
        are_read_alike = len(templates) == 1 and len(set(map(repr, converters.values()))) == 1
        trained_on = np.unique(fingerprints[:, IDENTITY] if are_read_alike else fingerprints)

    prepared_validation = []
    for dataset in validating:
        if dataset.role == "held out":
            split = splits[dataset.section]
            cached = split.cached
            rows = split.held_out
            if trained_on is not None and (held_out := split.held_out_fingerprints()) is not None:
                rows = Subset(rows, _positions_not_in_training(held_out, trained_on, dataset, cached.summary))
        else:
            cached = read(dataset)
            positions = None
            if trained_on is not None:
                positions = _positions_not_in_training(cached.fingerprints(), trained_on, dataset, cached.summary)
            rows = cached.decoded(positions)
        prepared_validation.append(PreparedSet(dataset, rows, cached.summary))
    return Prepared(prepared_training, prepared_validation)


class Split[T]:
    """A training set's rows, split into those to `train` on and those that are `held_out` for validation.

    The choice ignores the run's seed, so that runs can be compared.
    """

    def __init__(self, dataset: DataSet, cached: CachedRows[T], keep_apart: bool) -> None:
        self.cached = cached
        self.train: Sequence[T]
        self.held_out: Sequence[T] = []
        self._held_out_positions: Sequence[int] = []  # of the source's rows; unknown if they are joined into windows
        size = held_out_size(dataset)
        key = f"{dataset.section}.split_validation_size"
        if not size:
            self.train = cached.decoded()
        elif keep_apart and len(np.unique(fingerprints := cached.fingerprints()[:, IDENTITY])) < len(fingerprints):
            is_held_out = _hold_out_with_duplicates(fingerprints, size, dataset.section)
            self.train = cached.decoded(np.flatnonzero(~is_held_out))
            self.held_out = cached.decoded(np.flatnonzero(is_held_out))
            self._held_out_positions = np.flatnonzero(is_held_out).tolist()
        else:
            rows = _in_hold_out_order(cached.decoded())
            count = _held_out_count(size, len(rows), key)
            self.train = rows[count:]
            self.held_out = rows[:count]
            if not cached.summary.has_documents:
                self._held_out_positions = _in_hold_out_order(range(len(rows)))[:count]

    def training_fingerprints(self) -> Fingerprints:
        return np.delete(self.cached.fingerprints(), np.fromiter(self._held_out_positions, np.intp), axis=0)

    def held_out_fingerprints(self) -> Fingerprints | None:
        """The fingerprint of each held-out row. None for windows of documents, which have none."""
        if self.cached.summary.has_documents:
            return None
        return self.cached.fingerprints(self._held_out_positions)

    # With the next three methods, a resumed run finds out whether it would hold out rows that it has trained on.

    def held_out_digest(self) -> str:
        """A hash of the held-out rows. Empty if there are none."""
        if not self.held_out:
            return ""
        fingerprints = self.held_out_fingerprints()
        if fingerprints is None:
            return f"{len(self.held_out)} windows of {self.cached.summary.digest[:16]}"
        return checksums.of_bytes(np.sort(fingerprints[:, CONTENT]).tobytes())[:16]

    def sample(self) -> list[int]:
        """The content's fingerprints of a few rows from all over the source."""
        stride = max(1, len(self.cached) // _SAMPLE_ROWS)
        return list(self.cached.fingerprints(range(0, len(self.cached), stride))[:, CONTENT].tolist())

    def has_any_of(self, sample: Sequence[int]) -> bool:
        """Whether the source has a row of another source's `sample`."""
        return bool(np.isin(np.array(sample, np.uint64), self.cached.fingerprints()[:, CONTENT]).any())


def _hold_out_with_duplicates(fingerprints: np.ndarray, size: float, section: str) -> np.ndarray:
    """Return a mask of the rows to hold out, which never separates a row from its duplicates.

    So it may hold out fewer rows than `size` asks for. If every group of duplicates is larger than that, one of the
    smallest groups is held out.
    """
    rows_to_fill = _held_out_count(size, len(fingerprints), f"{section}.split_validation_size")
    _, group_of_row, group_sizes = np.unique(fingerprints, return_inverse=True, return_counts=True)
    if len(group_sizes) == 1:
        raise UserError(
            f"All {len(fingerprints):,} rows of {section} are the same, so {section}.split_validation_size can hold "
            f"none out of training. {ALLOW_OVERLAP}"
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


def _positions_not_in_training(
    validation: Fingerprints, sorted_training: Fingerprints, dataset: DataSet, summary: Summary
) -> np.ndarray:
    """Find the rows of a validation set that no training set has. `summary` gets the number of the others."""
    neighbours = sorted_training[np.searchsorted(sorted_training, validation).clip(max=len(sorted_training) - 1)]
    positions = np.flatnonzero((neighbours != validation).all(axis=1))
    if not len(positions):
        rows = "rows that are held out of" if dataset.role == "held out" else "rows of"
        raise UserError(
            f"All {len(validation):,} {rows} {dataset.section} ({dataset.source.location}) are also in data.train, so "
            f"none is left to validate on. Take them out of the training data. {ALLOW_OVERLAP}"
        )
    summary.also_trained_on = len(validation) - len(positions)
    return positions


def _held_out_count(size: float, row_count: int, key: str) -> int:
    """Convert a number of rows, or a fraction of them, to a count. `key` is the config key that sets `size`."""
    count = int(size) if size >= 1 else max(1, round(size * row_count))
    if count >= row_count:
        raise UserError(f"{key}={size:g} leaves none of {row_count} rows to train on. Lower it.")
    return count


def _in_hold_out_order[T](rows: Sequence[T]) -> Sequence[T]:
    """Shuffle rows; callers hold out the leading ones. Resumed runs rely on this order, so it must never change."""
    return Subset(rows, range(len(rows)), key="held out")
