"""The cache of converted rows. A source is converted once, into a file that later runs find again by a hash.

The file is read one record at a time, so memory does not grow with the data. `prepare.py` is the only user.
If the rows have images, a second file lists the images' files, so that a change to one of them is noticed.
"""

import hashlib
import json
import math
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from nemo_rl.base import streams
from nemo_rl.data.converter import Converted, Converter
from nemo_rl.data.images import ImageReader, file_state
from nemo_rl.data.order import Mapped, Subset
from nemo_rl.data.parallel import ordered_map
from nemo_rl.data.rows import Row
from nemo_rl.data.sources import Source
from nemo_rl.errors import UserError, first_line

# Three hashes of each row, as [rows, 3]: of its `Converted.identity`, of its `Converted.content`, and of its columns.
type Fingerprints = NDArray[np.uint64]
IDENTITY = 0
CONTENT = 1

# The code that decides what is cached.
_CODE_FILES = ("data/**/*.py", "chat/**/*.py", "base/image*.py", "base/plain_json.py", "nn/image_processor.py")
_IMAGE_LIST_SUFFIX = ".images"
# Rows are converted in chunks. A chunk ends when it reaches either of these limits.
_CHUNK_ROWS = 512
_CHUNK_CHARACTERS = 2**20
# Before each row's record: its three fingerprints, the length of its longest sequence, and `Converted.joinable`.
_ROW_HEADER = struct.Struct("<QQQI?")
_OFFSET = struct.Struct("<Q")
_TWO_OFFSETS = struct.Struct("<QQ")


@dataclass
class Summary:
    """What was found in a source while it was converted. It is stored with the records, and shown to the user."""

    rows: int = 0  # the number of rows, including the dropped ones
    longest: int = 0  # the length of the longest sequence, in tokens
    digest: str = ""  # a hash of the rows' content. A checkpoint stores it, to detect changed data
    # Like `digest`, but it also depends on the order of each row's keys. Checkpoints of release 9a27119 store this one.
    ordered_digest: str = ""
    unread: list[str] = field(default_factory=list)  # the columns that had no effect
    columns: list[str] = field(default_factory=list)
    file_notes: list[str] = field(default_factory=list)  # what the readers printed, to repeat when the cache is used
    counts: dict[str, int] = field(default_factory=dict)  # the number of rows with each note
    firsts: dict[str, str] = field(default_factory=dict)  # the origin of the first row with each note
    too_long: dict[str, str] = field(default_factory=dict)  # the remedy for each note that stops the run
    with_images: int = 0  # the number of rows that have images
    # The width and height of the smallest, the largest, the tallest and the widest image.
    extreme_image_sizes: list[tuple[int, int]] = field(default_factory=list)
    has_documents: bool = False  # some rows are plain documents, to be joined and cut into fixed-length windows
    also_trained_on: int = 0  # the number of validation rows that were left out, as duplicates of training rows
    skipped: int = 0  # the number of rows that the set's processor left out. `rows` does not count them

    def describe(self) -> list[str]:
        """Write the lines that tell the user how the rows were read."""
        lines = []
        for note, count in self.counts.items():
            first = f" (first: {self.firsts[note]})" if count < self.rows else ""
            lines.append(f"{count:,} {note}{first}")
        if self.with_images:
            lines.append(f"{self.with_images:,} with images")
        if self.skipped:
            lines.append(f"{self.skipped:,} more skipped by the processor")
        if self.also_trained_on:
            lines.append(f"{self.also_trained_on:,} left out of validation, as they are also training rows")
        if self.unread:
            lines.append(f"Columns that are not read: {', '.join(self.unread):.1000}")
        return lines

    def add_row(self, origin: str, converted: Converted, image_sizes: Sequence[tuple[int, int]] = ()) -> None:
        """Count one converted row."""
        self.rows += 1
        if image_sizes:
            self.with_images += 1
            sizes = [*self.extreme_image_sizes, *image_sizes]
            by_area = sorted(sizes, key=math.prod)
            by_shape = sorted(sizes, key=lambda size: size[0] / size[1])
            self.extreme_image_sizes = [by_area[0], by_area[-1], by_shape[0], by_shape[-1]]
        notes = list(converted.notes)
        if converted.too_long:
            notes.append(converted.too_long.cause)
            self.too_long[converted.too_long.cause] = converted.too_long.remedy
        for note in notes:
            self.counts[note] = self.counts.get(note, 0) + 1
            self.firsts.setdefault(note, origin)
        if converted.record is not None:
            self.longest = max(self.longest, converted.length)
            self.has_documents |= converted.joinable


class CachedRows[T]:
    """The usable rows of a source. The constructor converts the source, unless `cache_dir` already has the result.

    Raises `UserError` if any row is refused, or none is usable.
    """

    def __init__(self, source: Source, converter: Converter[T], cache_dir: Path) -> None:
        self._source_name = source.name
        self._converter = converter
        self._path = cache_dir / f"{_cache_key(source, converter)}.tokens"

        records = _open_if_complete(self._path, bytes)
        if records is None or (records.metadata["with_images"] and _images_have_changed(self._path)):
            _convert_source(source, converter, self._path)
            records = _RecordFile(self._path, bytes)
        else:
            for note in records.metadata["file_notes"]:
                streams.note(note)
        self._records = records
        self.summary = replace(Summary(**records.metadata), skipped=source.skipped)
        self._check_usable()

    def _check_usable(self) -> None:
        summary = self.summary
        for cause, remedy in summary.too_long.items():
            raise UserError(
                f"{self._source_name}: {summary.counts[cause]:,} of {summary.rows:,} rows {cause} "
                f"(first: {summary.firsts[cause]}). {remedy}"
            )
        if not self._records:
            cause = f"no usable rows: {'; '.join(summary.describe())}" if summary.rows else "no rows"
            raise UserError(f"{self._source_name} has {cause}.")

    def __len__(self) -> int:
        return len(self._records)

    def fingerprints(self, positions: Iterable[int] | None = None) -> Fingerprints:
        """Read the fingerprints of the rows at these positions, or of all rows. Duplicate rows have equal ones."""
        positions = range(len(self)) if positions is None else positions
        headers = (self._records.read_start(position, _ROW_HEADER.size) for position in positions)
        return np.fromiter((_ROW_HEADER.unpack(header)[:3] for header in headers), np.dtype((np.uint64, 3)))

    def decoded(self, positions: NDArray[np.intp] | None = None) -> Sequence[T]:
        """Return what a training loop takes from the rows at these ascending positions, or from all rows."""
        if positions is not None and len(positions) == len(self):
            positions = None
        if self.summary.has_documents:
            return self._join_documents(positions)
        decode = self._converter.decode
        rows = Mapped(self._records, lambda record: decode(record[_ROW_HEADER.size :]))
        return rows if positions is None else Subset(rows, positions)

    def _join_documents(self, positions: NDArray[np.intp] | None) -> Sequence[T]:
        """Join documents into windows. The windows depend on which rows are chosen, so each choice has a cache file."""
        choice = hashlib.sha256(b"" if positions is None else positions.tobytes()).hexdigest()[:16]
        path = self._path.with_suffix(f".{choice}.windows")
        metadata = {"longest": 0}

        def window_records() -> Iterator[bytes]:
            rows = self._records if positions is None else Subset(self._records, positions)
            for window in self._converter.assemble(map(_unpack_row, rows)):
                assert window.record is not None
                metadata["longest"] = max(metadata["longest"], window.length)
                yield window.record

        windows = _open_if_complete(path, self._converter.decode)
        if windows is None:
            _write_records(path, window_records(), get_metadata=lambda: metadata)
            windows = _RecordFile(path, self._converter.decode)
        if not windows:
            raise UserError(f"{self._source_name} has no usable rows: its documents have no token to predict.")
        self.summary.longest = max(self.summary.longest, windows.metadata["longest"])
        return windows


def _cache_key(source: Source, converter: Converter[Any]) -> str:
    """Hash everything that the records depend on. This includes the code, so the cache needs no format version."""
    code = []
    for pattern in _CODE_FILES:
        code += [file.read_bytes() for file in sorted(Path(__file__).parents[1].glob(pattern))]
    # The same relative paths name other images in another working directory.
    directory = Path.cwd() if converter.model_takes_images else None
    parts = (source.identity, source.keys, converter.cache_key(), version("transformers"), code, directory)
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def _images_have_changed(path: Path) -> bool:
    """Whether an image of the records at `path` has been written, replaced or deleted since they were made."""
    try:
        with path.with_suffix(_IMAGE_LIST_SUFFIX).open("rb") as image_list:
            return any(file_state(image_path) != state for image_path, state in map(json.loads, image_list))
    except (OSError, ValueError):
        return True


def _pack_row(converted: Converted, row_digest: bytes) -> bytes:
    assert converted.record is not None
    identity = _fingerprint(converted.identity or converted.record)
    fingerprints = identity, _fingerprint(converted.content or row_digest), _fingerprint(row_digest)
    return _ROW_HEADER.pack(*fingerprints, converted.length, converted.joinable) + converted.record


def _fingerprint(value: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(value, digest_size=8).digest())


def _unpack_row(stored: bytes) -> Converted:
    *_, length, joinable = _ROW_HEADER.unpack_from(stored)
    return Converted(stored[_ROW_HEADER.size :], length, joinable=joinable)


def _convert_source(source: Source, converter: Converter[Any], path: Path) -> None:
    """Convert every row of a source, and write the records with their `Summary` to `path`."""
    summary = Summary()
    console = Console(stderr=True)
    progress = Progress(
        TextColumn("Tokenising"),
        BarColumn(),
        TextColumn("{task.completed:,} rows"),
        TimeElapsedColumn(),
        console=console,
        transient=True,
        disable=not console.is_terminal,
    )
    task = progress.add_task("", total=None)

    def records(image_list: IO[bytes]) -> Iterator[bytes]:
        # The prompt template is part of the digests, as its file may change under the same name.
        template = source.keys.template.text.encode() if source.keys.template else b""
        digest = hashlib.sha256(template)
        ordered_digest = hashlib.sha256(template)
        columns: dict[str, None] = {}  # these two are ordered sets
        unread: dict[str, None] = {}
        earlier_notes = len(streams.notes)

        image_reader = ImageReader(
            path.parent / "images", source.keys, converter.model_takes_images, converter.configured_columns
        )
        convert_chunk = partial(_convert_chunk, converter, image_reader)
        with closing(ordered_map(convert_chunk, _chunks(source.rows()))) as chunks:
            for chunk in chunks:
                columns |= chunk.columns
                for row in chunk.rows:
                    digest.update(row.digest)
                    ordered_digest.update(row.ordered_digest)
                    unread |= dict.fromkeys(row.converted.unread)
                    summary.add_row(row.origin, row.converted, row.image_sizes)
                    image_list.write(row.image_list)
                    if row.converted.record is not None:
                        yield _pack_row(row.converted, row.digest)
                progress.update(task, completed=summary.rows)

        summary.digest = digest.hexdigest()
        summary.ordered_digest = ordered_digest.hexdigest()
        summary.columns = list(columns)
        summary.unread = [name for name in unread if name != source.keys.system_key]
        summary.file_notes = streams.notes[earlier_notes:]

    # The list is put in place last. Beside an older list, the new records are only taken for stale.
    with progress if console.is_terminal else nullcontext(), _writing(path.with_suffix(_IMAGE_LIST_SUFFIX)) as file:
        _write_records(path, records(file), get_metadata=lambda: asdict(summary))


@dataclass(frozen=True)
class _ConvertedRow:
    origin: str
    digest: bytes
    ordered_digest: bytes
    converted: Converted
    image_list: bytes  # a line of JSON for each of the row's images: its path, and the `file_state`
    image_sizes: list[tuple[int, int]]


@dataclass(frozen=True)
class _ConvertedChunk:
    rows: list[_ConvertedRow]
    columns: dict[str, None]  # the names of the rows' columns, as an ordered set


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk = []
    characters = 0
    for row in rows:
        chunk.append(row)
        characters += row.size
        if characters > _CHUNK_CHARACTERS or len(chunk) == _CHUNK_ROWS:
            yield chunk
            chunk = []
            characters = 0
    if chunk:
        yield chunk


def _convert_chunk(converter: Converter[Any], image_reader: ImageReader, rows: list[Row]) -> _ConvertedChunk:
    """Convert and hash some rows. For a large source, this runs in a child process."""
    converted_rows = []
    columns: dict[str, None] = {}
    for given in rows:
        row, images = image_reader.read(given)
        paths = dict.fromkeys(str(image.path) for image in images)
        image_list = b"".join(json.dumps([path, file_state(path)]).encode() + b"\n" for path in paths)
        digest, ordered_digest = _row_digests(row)
        converted = converter.convert(row, image_reader.keys)
        if converted.content is None and converted.unread:
            read_columns = {name: value for name, value in row.columns.items() if name not in converted.unread}
            content, _ = _row_digests(Row(read_columns, row.origin))
            converted = replace(converted, content=content)
        sizes = [image.size for image in images]
        converted_rows.append(_ConvertedRow(row.origin, digest, ordered_digest, converted, image_list, sizes))
        columns |= dict.fromkeys(row.columns)
    return _ConvertedChunk(converted_rows, columns)


def _row_digests(row: Row) -> tuple[bytes, bytes]:
    """Hash a row without and with the order of its keys. Checkpoints store the results, so they must never change."""
    in_given_order = json.dumps(row.columns, default=str)
    # After a round trip through JSON every key is text, so the keys can be sorted.
    in_sorted_order = json.dumps(json.loads(in_given_order), sort_keys=True)
    return hashlib.sha256(in_sorted_order.encode()).digest(), hashlib.sha256(in_given_order.encode()).digest()


class _RecordFile[T](Sequence[T]):
    """A file that `_write_records` wrote, as a sequence that reads and decodes a record when it is asked for.

    The constructor raises OSError or ValueError unless the file is complete.
    """

    def __init__(self, path: Path, decode: Callable[[bytes], T]) -> None:
        self._decode = decode
        self._descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)

        footer_start = os.fstat(self._descriptor).st_size - _TWO_OFFSETS.size
        self._offsets_start, metadata_start = self._read_two_offsets(footer_start)
        if not self._offsets_start < metadata_start < footer_start:
            raise ValueError(f"{path} is cut short")
        self._count = (metadata_start - self._offsets_start) // _OFFSET.size - 1
        self.metadata: dict[str, Any] = json.loads(self._read(metadata_start, footer_start))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self, range(self._count)[index])
        start, end = self._record_span(index)
        return self._decode(self._read(start, end))

    def read_start(self, index: int, size: int) -> bytes:
        """Read the first `size` bytes of a record, without the rest."""
        start, _ = self._record_span(index)
        return self._read(start, start + size)

    def _record_span(self, index: int) -> tuple[int, int]:
        index = range(self._count)[index]  # resolves a negative index, and raises IndexError if out of range
        return self._read_two_offsets(self._offsets_start + index * _OFFSET.size)

    def _read_two_offsets(self, position: int) -> tuple[int, int]:
        return _TWO_OFFSETS.unpack(self._read(position, position + _TWO_OFFSETS.size))

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._descriptor, end - start, start)


def _open_if_complete[T](path: Path, decode: Callable[[bytes], T]) -> _RecordFile[T] | None:
    with suppress(OSError, ValueError):
        return _RecordFile(path, decode)
    return None


def _write_records(path: Path, records: Iterable[bytes], get_metadata: Callable[[], dict[str, Any]]) -> None:
    """Write a file of records atomically. `get_metadata` is called after the last record has been taken.

    The file holds the records, their offsets, the metadata as JSON, and a footer that says where the offsets and the
    metadata start.
    """
    with _writing(path) as file, tempfile.TemporaryFile(dir=path.parent) as offsets:
        records_end = 0
        offsets.write(_OFFSET.pack(records_end))
        for record in records:
            records_end += file.write(record)
            offsets.write(_OFFSET.pack(records_end))
        offsets.seek(0)
        shutil.copyfileobj(offsets, file)
        footer = _TWO_OFFSETS.pack(records_end, file.tell())
        file.write(json.dumps(get_metadata()).encode() + footer)


@contextmanager
def _writing(path: Path) -> Iterator[IO[bytes]]:
    """Open a temporary file, which becomes `path` when the block ends, unless the block fails or writes nothing."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete_on_close=False) as file:
            yield file
            if file.tell():
                file.flush()
                os.fsync(file.fileno())
                os.replace(file.name, path)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {path.parent} ({first_line(error)}). Set data.cache_dir."
        ) from error
