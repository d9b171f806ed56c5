"""A set's `processor`: the user's function that converts each row before it is read.

The function runs over the whole source at the start of every job, and the cache is keyed by what it returns. So the
cache is never stale, even if the function reads other files.
"""

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nemo_rl.base.image import Image
from nemo_rl.base.seeding import restoring_global_generators, seed_global_generators
from nemo_rl.base.signatures import signature_mismatch
from nemo_rl.chat.image_views import replace_images
from nemo_rl.data.rows import Row, plain_row
from nemo_rl.errors import UserError, first_line


@dataclass(frozen=True)
class Processor:
    """A processor function. `label` is its config key and value, for messages."""

    label: str
    function: Callable[[dict[str, Any]], Any]

    def __post_init__(self) -> None:
        if mismatch := signature_mismatch(self.function, 1):
            raise UserError(f"{self.label} must be a function of one argument, the row ({mismatch}).")

    def __call__(self, row: Row) -> Row | None:
        """Convert one row. None means that it is skipped."""
        given = replace_images(row.columns, Image.open) if row.has_image_objects else row.columns
        try:
            columns = self.function(given)
        except (Exception, SystemExit) as error:
            raise UserError(
                f"{self.label} raised {first_line(error)} for {row.origin}: {row.describe_columns()}. Mend it, or "
                "return None to skip such rows."
            ) from error
        if columns is None:
            return None
        if not isinstance(columns, Mapping):
            raise UserError(f"{self.label} must return a dict or None, but returned {columns!r:.80} for {row.origin}.")
        converted = plain_row(columns, f"What {self.label} returned for {row.origin}")
        return replace(
            row, columns=converted.columns, size=converted.size, has_image_objects=converted.has_image_objects
        )


class ProcessedRows:
    """What a processor makes of some rows. They are kept in a temporary file in `folder`, so it sees each row once.

    Attributes:
        digest: A hash of the results.
        skipped: The number of rows for which the processor returned None.
    """

    def __init__(self, rows: Iterable[Row], processor: Processor, folder: Path) -> None:
        self.skipped = 0
        self._count = 0
        digest = hashlib.sha256()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (it lives as long as this object)
            weakref.finalize(self, self._file.close)
            with restoring_global_generators():
                seed_global_generators(0, seed_gpus=False)  # so that a resumed run gets the same rows
                for processed in map(processor, rows):
                    if processed is None:
                        self.skipped += 1
                        continue
                    self._count += 1
                    digest.update(repr(processed).encode())
                    pickle.dump(processed, self._file)
            self._file.flush()
        except OSError as error:
            raise UserError(f"Cannot write in {folder} ({first_line(error)}). Set data.cache_dir.") from error
        if self.skipped and not self._count:
            raise UserError(f"{processor.label} returned None for all {self.skipped:,} rows. It must return the row.")
        self.digest = digest.hexdigest()

    def __iter__(self) -> Iterator[Row]:
        self._file.seek(0)
        for _ in range(self._count):
            yield pickle.load(self._file)
