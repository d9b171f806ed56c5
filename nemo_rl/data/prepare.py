"""Tokenising a source once, into a cache that later runs find again."""

import hashlib
import json
import os
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from nemo_rl.base import streams
from nemo_rl.chat.tokenizer import Encoder
from nemo_rl.data.config import DataConfig
from nemo_rl.data.hold_out import Fingerprints, has_duplicates, hold_out, hold_out_groups, without_training_rows
from nemo_rl.data.in_memory import MemoryRows
from nemo_rl.data.length import TooLong
from nemo_rl.data.order import Subset
from nemo_rl.data.parallel import ordered_map
from nemo_rl.data.rows import Row
from nemo_rl.data.shapes import ColumnKeys
from nemo_rl.data.sources import Source, open_train, open_validation
from nemo_rl.data.store import Store, write_store
from nemo_rl.errors import UserError, first_line

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**20
# Before each cached row: its fingerprint, the length of its longest sequence, and whether it is to be joined.
_HEADER = struct.Struct("<QI?")


@dataclass(frozen=True)
class Converted:
    record: bytes | None  # None if the row is dropped
    length: int  # tokens of its longest sequence
    notes: Sequence[str] = ()  # what to count the row under; the user is shown each with its count
    joinable: bool = False
    unread: Sequence[str] = ()  # the row's columns that had no effect
    too_long: TooLong | None = None  # set if the row is refused for its length
    identity: bytes | None = None  # what the row's duplicates have too, if that is not the whole record


class Converter[T](Protocol):
    """Rows to records, and records to what a training loop takes. Its repr holds its settings."""

    @property
    def encoder(self) -> Encoder | None: ...

    @property
    def reads_usual_columns(self) -> bool: ...

    def convert(self, row: Row, keys: ColumnKeys) -> Converted: ...

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        """What is trained on, from rows of which some are `joinable`."""

    def decode(self, record: bytes) -> T: ...


@dataclass
class Summary:
    rows: int = 0
    longest: int = 0
    digest: str = ""  # of the rows' content
    ordered_digest: str = ""  # the same, and of the order of their keys; checkpoints of release 9a27119 have this one
    unread: list[str] = field(default_factory=list)
    columns: list[str] = field(default_factory=list)
    file_notes: list[str] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)  # by note
    firsts: dict[str, str] = field(default_factory=dict)  # the first row of each note
    too_long: dict[str, str] = field(default_factory=dict)  # the remedy for each note that stops the run
    has_documents: bool = False  # which are joined before they are trained on
    also_trained_on: int = 0  # validation rows that were left out

    def describe(self) -> list[str]:
        lines = [
            f"{count:,} {note}" + (f" (first: {self.firsts[note]})" if count < self.rows else "")
            for note, count in self.counts.items()
        ]
        if self.also_trained_on:
            lines.append(f"{self.also_trained_on:,} left out of validation, as they are also training rows")
        if self.unread:
            lines.append(f"Columns that are not read: {', '.join(self.unread):.1000}")
        return lines


@dataclass(frozen=True)
class Prepared[T]:
    train: Sequence[T]
    validation: Sequence[T]
    summaries: dict[str, Summary]  # by config section

    @property
    def longest(self) -> int:
        return max((summary.longest for summary in self.summaries.values()), default=0)

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for summary in self.summaries.values() for name in summary.columns))


def prepare[T](
    config: DataConfig,
    converter: Converter[T],
    train: bool = True,
    validation: bool = True,
    given: Mapping[str, MemoryRows] = {},
) -> Prepared[T]:
    """Training rows are read even if not asked for, when the validation rows are among them. `given` is by section."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "nemo_rl")
    cache = Path(config.cache_dir or default).expanduser()
    size, keeps_apart = config.train.split_validation_size, not config.allow_validation_overlap
    training: Sequence[T] = []
    held: Sequence[T] = []
    summaries = {}
    rows = None
    if train or size:
        rows = _CachedRows(open_train(config, given.get("data.train"), converter.reads_usual_columns), converter, cache)
        summaries["data.train"] = rows.summary
        if not size:
            training = rows.examples()
        elif keeps_apart and has_duplicates(fingerprints := rows.fingerprints()):
            training, held = map(rows.examples, hold_out_groups(rows.positions, size, fingerprints))
        else:
            training, held = hold_out(rows.examples(), size)
    if validation and (source := open_validation(config, given.get("data.validation"), converter.reads_usual_columns)):
        others = _CachedRows(source, converter, cache)
        summaries[source.keys.section] = others.summary
        unseen: Sequence[int] = others.positions
        if rows and keeps_apart:
            unseen = without_training_rows(unseen, others.fingerprints(), rows.fingerprints(), source.name)
            others.summary.also_trained_on = len(others.positions) - len(unseen)
        held = others.examples(unseen)
    return Prepared(training, held if validation else [], summaries)


class _CachedRows[T]:
    """The usable rows of a source, each tokenised by itself."""

    def __init__(self, source: Source, converter: Converter[T], cache: Path) -> None:
        # The code is part of the key, so the cache needs no format version and is never out of date.
        package = Path(__file__).parents[1]
        files = sorted(file for folder in ("data", "chat") for file in (package / folder).rglob("*.py"))
        code = [file.read_bytes() for file in files]
        parts = (
            source.identity,
            source.keys,
            converter,
            converter.encoder and converter.encoder.identity(),
            version("transformers"),
            code,
        )
        self._path = cache / f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.tokens"
        self._name, self._converter = source.name, converter
        if (store := _opened(self._path, bytes)) is None:
            _build(self._path, source, converter)
            store = Store(self._path, bytes)
        else:
            for message in store.summary["file_notes"]:
                streams.note(message)
        self._store, self.positions = store, range(len(store))
        self.summary = summary = Summary(**store.summary)
        for cause, remedy in summary.too_long.items():
            count, first = summary.counts[cause], summary.firsts[cause]
            raise UserError(f"{source.name}: {count:,} of {summary.rows:,} rows {cause} (first: {first}). {remedy}")
        if not store:
            cause = f"no usable rows: {'; '.join(summary.describe())}" if summary.rows else "no rows"
            raise UserError(f"{source.name} has {cause}.")

    def fingerprints(self) -> Fingerprints:
        headers = (self._store.head(position, _HEADER.size) for position in self.positions)
        return np.fromiter((_HEADER.unpack(header)[0] for header in headers), np.uint64)

    def examples(self, positions: Sequence[int] | None = None) -> Sequence[T]:
        """What a loop takes from the rows at these positions, or from all."""
        is_all = positions is None or len(positions) == len(self.positions)
        chosen = None if is_all else np.fromiter(positions or (), np.intp)
        if self.summary.has_documents:
            return self._joined(chosen)
        decode = self._converter.decode
        rows = Store(self._path, lambda record: decode(record[_HEADER.size :]))
        return rows if chosen is None else Subset(rows, chosen)

    def _joined(self, chosen: NDArray[np.intp] | None) -> Store[T]:
        """Join documents into windows, which get a cache file of their own."""
        choice = hashlib.sha256(b"" if chosen is None else chosen.tobytes()).hexdigest()[:16]
        path, longest = self._path.with_suffix(f".{choice}.windows"), 0

        def records() -> Iterator[bytes]:
            nonlocal longest
            rows = self._store if chosen is None else Subset(self._store, chosen)
            for converted in self._converter.assemble(map(_without_header, rows)):
                assert converted.record is not None
                longest = max(longest, converted.length)
                yield converted.record

        if (windows := _opened(path, self._converter.decode)) is None:
            _write(path, records(), lambda: {"longest": longest})
            windows = Store(path, self._converter.decode)
        if not windows:
            raise UserError(f"{self._name} has no usable rows: its documents have no token to predict.")
        self.summary.longest = max(self.summary.longest, windows.summary["longest"])
        return windows


def _opened[T](path: Path, decode: Callable[[bytes], T]) -> Store[T] | None:
    """None if the file is missing or cut short."""
    with suppress(OSError, ValueError):
        return Store(path, decode)
    return None


def _write(path: Path, records: Iterable[bytes], summarise: Callable[[], dict[str, Any]]) -> None:
    try:
        write_store(path, records, summarise)
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {path.parent} ({first_line(error)}). Set data.cache_dir."
        ) from error


def _with_header(converted: Converted) -> bytes:
    assert converted.record is not None
    fingerprint = hashlib.blake2b(converted.identity or converted.record, digest_size=8).digest()
    return _HEADER.pack(int.from_bytes(fingerprint), converted.length, converted.joinable) + converted.record


def _without_header(stored: bytes) -> Converted:
    _, length, joinable = _HEADER.unpack_from(stored)
    return Converted(stored[_HEADER.size :], length, joinable=joinable)


def _build[T](path: Path, source: Source, converter: Converter[T]) -> None:
    summary, console = Summary(), Console(stderr=True)
    columns = TextColumn("Tokenising"), BarColumn(), TextColumn("{task.completed:,} rows"), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task("", total=None)

    def kept() -> Iterator[Converted]:
        # The template is part of the digest, as its file may change under the same name.
        template = source.keys.template.text.encode() if source.keys.template else b""
        digest, ordered = hashlib.sha256(template), hashlib.sha256(template)
        names, unread = dict[str, None](), dict[str, None]()
        noted = len(streams.notes)
        work = partial(_convert, converter, source.keys)
        with closing(ordered_map(work, _chunks(source.rows()))) as chunks:
            for chunk in chunks:
                names |= chunk.columns
                for origin, (row_digest, ordered_digest), converted in chunk.rows:
                    digest.update(row_digest)
                    ordered.update(ordered_digest)
                    unread |= dict.fromkeys(converted.unread)
                    notes = list(converted.notes)
                    if converted.too_long:
                        notes.append(converted.too_long.cause)
                        summary.too_long[converted.too_long.cause] = converted.too_long.remedy
                    for note in notes:
                        summary.counts[note] = summary.counts.get(note, 0) + 1
                        summary.firsts.setdefault(note, origin)
                    if converted.record is not None:
                        yield converted
                summary.rows += len(chunk.rows)
                progress.update(task, completed=summary.rows)
        summary.digest, summary.ordered_digest = digest.hexdigest(), ordered.hexdigest()
        summary.columns, summary.unread = list(names), [name for name in unread if name != source.keys.system]
        summary.file_notes = streams.notes[noted:]

    def records() -> Iterator[bytes]:
        for converted in kept():
            summary.longest = max(summary.longest, converted.length)
            summary.has_documents |= converted.joinable
            yield _with_header(converted)

    with progress if console.is_terminal else nullcontext():
        _write(path, records(), lambda: asdict(summary))


@dataclass(frozen=True)
class _Chunk:
    rows: list[tuple[str, tuple[bytes, bytes], Converted]]  # origin, digests and result
    columns: dict[str, None]


def _chunks(rows: Iterable[Row]) -> Iterator[list[Row]]:
    chunk, size = [], 0
    for row in rows:
        chunk.append(row)
        if (size := size + row.size) > _CHUNK_CHARACTERS or len(chunk) == _CHUNK_ROWS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def _convert[T](converter: Converter[T], keys: ColumnKeys, rows: list[Row]) -> _Chunk:
    return _Chunk(
        [(row.origin, _digests(row), converter.convert(row, keys)) for row in rows],
        {name: None for row in rows for name in row.columns},
    )


def _digests(row: Row) -> tuple[bytes, bytes]:
    """Without and with the order of its keys. Checkpoints store the results, so they must never change."""
    ordered = json.dumps(row.columns, default=str)
    # Read again, every key is text, and so can be sorted.
    plain = json.dumps(json.loads(ordered), sort_keys=True)
    return hashlib.sha256(plain.encode()).digest(), hashlib.sha256(ordered.encode()).digest()
