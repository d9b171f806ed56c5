"""Tokenising a source once, into a cache that later runs find again."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from nemo_rl.base import streams
from nemo_rl.data.config import DataConfig
from nemo_rl.data.in_memory import MemoryRows
from nemo_rl.data.parallel import ordered_map
from nemo_rl.data.rows import Row
from nemo_rl.data.shapes import ColumnKeys
from nemo_rl.data.sources import Source, hold_out, open_train, open_validation
from nemo_rl.data.store import Store, write_store
from nemo_rl.data.tokenizer import Encoder
from nemo_rl.errors import UserError, first_line

_CHUNK_ROWS, _CHUNK_CHARACTERS = 512, 2**20


@dataclass(frozen=True)
class Converted:
    record: bytes | None  # None if the row is dropped
    length: int  # tokens of its longest sequence
    notes: Sequence[str] = ()  # what to count the row under; the user is shown each with its count
    joinable: bool = False
    unread: Sequence[str] = ()  # the row's columns that had no effect


class Converter[T](Protocol):
    """Rows to records, and records to what a training loop takes. Its repr holds its settings."""

    @property
    def encoder(self) -> Encoder: ...

    def convert(self, row: Row, keys: ColumnKeys) -> Converted: ...

    def assemble(self, converted: Iterable[Converted]) -> Iterator[Converted]:
        """What is stored, from the rows that were kept."""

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

    def describe(self) -> list[str]:
        return [
            f"{count:,} {note}" + (f" (first: {self.firsts[note]})" if count < self.rows else "")
            for note, count in self.counts.items()
        ] + [f"Columns that are not read: {', '.join(self.unread):.1000}"] * bool(self.unread)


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
    rows: Sequence[T] = []
    held: Sequence[T] = []
    summaries = {}
    if train or config.train.split_validation_size:
        rows, summaries["data.train"] = _cached(open_train(config, given.get("data.train")), converter, cache)
        rows, held = hold_out(rows, config.train.split_validation_size)
    if validation and (source := open_validation(config, given.get("data.validation"))):
        held, summaries[source.keys.section] = _cached(source, converter, cache)
    return Prepared(rows, held if validation else [], summaries)


def _cached[T](source: Source, converter: Converter[T], cache: Path) -> tuple[Store[T], Summary]:
    # The code is part of the key, so the cache needs no format version and is never out of date.
    code = [file.read_bytes() for file in sorted(Path(__file__).parent.rglob("*.py"))]
    parts = (source.identity, source.keys, converter, converter.encoder.identity(), version("transformers"), code)
    path = cache / f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.tokens"
    store = None
    with suppress(OSError, ValueError):
        store = Store(path, converter.decode)
        for message in store.summary["file_notes"]:
            streams.note(message)
    if store is None:
        _build(path, source, converter)
        store = Store(path, converter.decode)
    summary = Summary(**store.summary)
    if not store:
        cause = f"no usable rows: {'; '.join(summary.describe())}" if summary.rows else "no rows"
        raise UserError(f"{source.name} has {cause}.")
    return store, summary


def _build[T](path: Path, source: Source, converter: Converter[T]) -> None:
    summary, console = Summary(), Console(stderr=True)
    columns = TextColumn("Tokenising"), BarColumn(), TextColumn("{task.completed:,} rows"), TimeElapsedColumn()
    progress = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = progress.add_task("", total=None)

    def kept() -> Iterator[Converted]:
        template = (source.keys.template or "").encode()  # its file may change under the same name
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
                    for note in converted.notes:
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
        for converted in converter.assemble(kept()):
            assert converted.record is not None
            summary.longest = max(summary.longest, converted.length)
            yield converted.record

    try:
        with progress if console.is_terminal else nullcontext():
            write_store(path, records(), lambda: asdict(summary))
    except OSError as error:
        raise UserError(
            f"Cannot write the token cache in {path.parent} ({first_line(error)}). Set data.cache_dir."
        ) from error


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
