"""Where rows come from: files, a data set on the hub, Python objects or the built-in task.

`open_source` turns a set of the `data` section into a `Source`. For files, `find_files` expands the `data_path`, and
`read_file` chooses the reader in `formats/` for each.
"""

import glob
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile, islice, tee
from pathlib import Path

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.base.streams import note, warn
from nemo_rl.base.user_cache import user_cache_folder
from nemo_rl.compat import datasets_hub
from nemo_rl.data.arithmetic import arithmetic, arithmetic_pairs
from nemo_rl.data.columns import CHOSEN_COLUMNS, CONVERSATION_COLUMNS, KNOWN_COLUMNS, ColumnKeys, PromptTemplate
from nemo_rl.data.config import ARITHMETIC, SEEDS, DataConfig, PairDataConfig, SFTDataConfig, SourceConfig
from nemo_rl.data.formats.arrow import read_arrow, rows_of_batches
from nemo_rl.data.formats.delimited import HEADER_SEARCH_LINES, TableOptions, is_table, read_delimited
from nemo_rl.data.formats.json import is_json, read_json
from nemo_rl.data.formats.npy import read_npy
from nemo_rl.data.formats.text import TextPieces, read_pieces, read_prose
from nemo_rl.data.processing import ProcessedRows, Processor
from nemo_rl.data.rows import MemoryRows, Row
from nemo_rl.data.seeds import TRAINING_SEEDS, VALIDATION_SEEDS
from nemo_rl.data.sets import KNOWN_DATA_SETS, DataSet
from nemo_rl.errors import UserError, first_line

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_ARROW_SUFFIXES = (".parquet", ".arrow")
_DATA_SUFFIXES = (*_JSON_SUFFIXES, ".csv", ".tsv", *_ARROW_SUFFIXES, ".npy")
_PROSE_SUFFIXES = (".txt", ".text", ".md")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
# The first bytes of some kinds of file.
_ZIP_MAGIC = b"PK\x03\x04"
_OLD_OFFICE_MAGIC = b"\xd0\xcf\x11\xe0"
_PARQUET_MAGIC = b"PAR1"
# Files in a data set's folder that describe it, and are no part of it.
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")
_DESCRIPTION_STEMS = ("readme", "license", "licence")
_VALIDATION_SPLITS = ("validation", "val", "valid", "dev", "test")
_SAVE_AS_CSV = 'Save the sheet from Excel as "CSV UTF-8", and set data_path to that file.'

type _RowReader = Callable[[], Iterator[Row]]


@dataclass(frozen=True)
class Source:
    """The rows of one data set, not yet converted."""

    name: str  # its path or hub id, for messages
    keys: ColumnKeys
    identity: str  # changes whenever the rows do. It is part of the cache's key
    rows: _RowReader  # each call reads them from the start
    skipped: int = 0  # the number of rows that its processor has left out


@dataclass(frozen=True)
class UserData:
    """The Python objects that a job's data needs."""

    rows: Mapping[str, MemoryRows] = field(default_factory=dict)  # given by the caller, by the set's section
    processors: Mapping[str, Processor] = field(default_factory=dict)  # by the section of the set that names each


def open_source(
    data: DataConfig, dataset: DataSet, objects: UserData | None = None, usual_columns: bool = True
) -> Source:
    """Open the rows of a data set.

    Args:
        data: The `data` section.
        dataset: One of its sets.
        objects: The rows that the caller has given as Python objects, and the loaded processors.
        usual_columns: The converter's `reads_usual_columns`.

    Raises:
        UserError: The source does not exist or cannot be read, or its processor has failed.
    """
    objects = objects or UserData()
    processor = _choose_processor(data, dataset, objects)
    identity, read_rows = _open_unprocessed(data, dataset, objects, usual_columns, has_processor=bool(processor))
    skipped = 0
    if processor:
        processed = ProcessedRows(read_rows(), processor, cache_folder(data))
        identity = f"processed {processed.digest}"
        read_rows = processed.__iter__
        skipped = processed.skipped

    input_key = dataset.source.input_key
    output_key = dataset.source.output_key
    image_key = dataset.source.image_key
    if dataset.role == "validation" and (training := _training_source(data, dataset)):
        # Validation rows are read with the training rows' keys, if they have those columns.
        first_row = next(read_rows(), None)
        input_key = input_key or _if_column_of(first_row, training.input_key)
        output_key = output_key or _if_column_of(first_row, training.output_key)
        image_key = training.image_key if image_key is None else image_key
    settings = dataset.data_config(data)
    keys = ColumnKeys(
        section=dataset.section,
        input_key=input_key,
        output_key=output_key,
        system_key=settings.system_key,
        template=PromptTemplate.read(settings.prompt_template) if settings.prompt_template else None,
        allow_unused_columns=bool(data.allow_unused_columns),
        keep_tool_text=bool(data.keep_tool_text),
        image_key=image_key,
        fetch_image_urls=bool(data.fetch_image_urls),
    )
    name = str(dataset.source.location)
    if name == FROM_PYTHON and dataset.name:
        name = f"The set {dataset.name}"
    if not data.allow_suspect_rows:
        return Source(name, keys, identity, read_rows, skipped)

    def read_allowing_suspect_rows() -> Iterator[Row]:
        return (replace(row, allow_suspect=True) for row in read_rows())

    return Source(name, keys, f"{identity} suspect", read_allowing_suspect_rows, skipped)


def cache_folder(data: DataConfig) -> Path:
    """The folder that `data.cache_dir` stands for."""
    return Path(data.cache_dir or user_cache_folder()).expanduser()


def _open_unprocessed(
    data: DataConfig, dataset: DataSet, objects: UserData, usual_columns: bool = True, has_processor: bool = True
) -> tuple[str, _RowReader]:
    """Return the `identity` and the `rows` of a set, before any processor."""
    source, section = dataset.source, dataset.section
    validation = dataset.role in ("validation", "companion")
    if source.data_path == FROM_PYTHON:
        if section not in objects.rows:
            raise UserError(f"{section}.data_path={FROM_PYTHON} stands for rows. Pass them from Python again.")
        return objects.rows[section].digest(), objects.rows[section].__iter__
    if source.data_path:
        files = find_files(source.data_path, validation)
        tables = _table_options(data, dataset, allow_any_header=has_processor or not usual_columns)
        return _open_files(files, dataset.data_config(data).encoding, tables)
    if dataset.is_built_in:
        if not usual_columns and not has_processor:
            key = dataset.lineage[0].section if dataset.role == "companion" else section
            raise UserError(f"The built-in task has no rows for this algorithm. Set {key}.data_path to your data.")
        return _open_built_in(validation, as_pairs=isinstance(data, PairDataConfig))
    if source.dataset_name == SEEDS:
        return _open_seeds(VALIDATION_SEEDS if validation else TRAINING_SEEDS)
    return _open_hub(source, validation, section)


def _choose_processor(data: DataConfig, dataset: DataSet, objects: UserData) -> Processor | None:
    """The set's processor. A validation set without one takes its parent's, if their rows have the same columns."""
    parent = dataset.parent
    if parent is None or dataset.section in objects.processors:
        return objects.processors.get(dataset.section)
    inherited = objects.processors.get(parent.section)
    if inherited is None or dataset.role == "companion":
        return inherited
    try:
        parents_columns = _first_columns(data, parent, objects)
    except UserError as error:  # an evaluation may not have the training rows
        raise UserError(
            f"{error} Those rows are read to see whether {inherited.label} applies to {dataset.section} too. Or set "
            f"{dataset.section}.processor."
        ) from error
    if _first_columns(data, dataset, objects) == parents_columns:
        return inherited
    warn(
        f"{inherited.label} is not applied to {dataset.section}, whose rows have other columns. To apply it, set "
        f"{dataset.section}.processor."
    )
    return None


def _first_columns(data: DataConfig, dataset: DataSet, objects: UserData) -> set[str]:
    _, read_rows = _open_unprocessed(data, dataset, objects)
    return {name for row in islice(read_rows(), 1) for name in row.columns}


def _training_source(data: DataConfig, dataset: DataSet) -> SourceConfig | None:
    """The training set whose column keys a validation set may borrow: its parent, or else the only one."""
    if dataset.parent:
        return dataset.parent.source
    return None if isinstance(data.train, list) else data.train


def _if_column_of(row: Row | None, name: str | None) -> str | None:
    """Return `name` if the row has such a column, or else None."""
    return name if row and name and row.find(name.strip().lower()) else None


def _table_options(data: DataConfig, dataset: DataSet, allow_any_header: bool) -> TableOptions:
    """Collect the column names that this job expects, by which a reader finds a table's header."""
    source = dataset.source
    training = _training_source(data, dataset) or source
    names = [source.input_key, source.output_key, training.input_key, training.output_key]
    data = dataset.data_config(data)
    if isinstance(data, PairDataConfig):
        names += [data.chosen_key] if data.chosen_key else [*CHOSEN_COLUMNS, "chosen_ids", "completions", "response1"]
    job_columns = {name.strip().lower() for name in names if name}
    known_columns = {*KNOWN_COLUMNS, *job_columns}
    # A table of prompts alone is enough for RL, but not for SFT. So in SFT a first line of "Question" is a title.
    is_sft = isinstance(data, SFTDataConfig)
    return TableOptions(
        known_columns=known_columns,
        lone_columns={*CONVERSATION_COLUMNS, "text", "input_ids", *job_columns} if is_sft else known_columns,
        keep_totals=bool(data.allow_suspect_rows),
        allow_any_header=allow_any_header,
    )


def _open_files(files: list[Path], encoding: str | None, tables: TableOptions) -> tuple[str, _RowReader]:
    """Return the `identity` and the `rows` of a `Source` that reads these files."""

    def read_rows() -> Iterator[Row]:
        for file in files:
            folder = file.parent
            for row in read_file(file, encoding=encoding, tables=tables):
                yield replace(row, folder=folder)

    digests = [(str(file), _file_digest(file)) for file in files]
    return repr([encoding, *digests]), read_rows


def _file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}).") from error


def _open_built_in(validation: bool, as_pairs: bool) -> tuple[str, _RowReader]:
    def read_rows() -> Iterator[Row]:
        make_rows = arithmetic_pairs if as_pairs else arithmetic
        for number, columns in enumerate(make_rows(validation), 1):
            yield Row(columns, f"{ARITHMETIC}, row {number}")

    return f"{ARITHMETIC} {validation}", read_rows


def _open_seeds(seeds: range) -> tuple[str, _RowReader]:
    def read_rows() -> Iterator[Row]:
        return (Row({"seed": seed}, f"{SEEDS}, row {number}") for number, seed in enumerate(seeds, 1))

    return f"{SEEDS} {seeds}", read_rows


def _open_hub(source: SourceConfig, validation: bool, section: str) -> tuple[str, _RowReader]:
    import datasets  # slow to import, and most runs do not need it

    datasets_hub.disable_download_counts()
    name = str(source.dataset_name)
    hub_id, subset, validation_split = KNOWN_DATA_SETS.get(name, (name, None, "validation"))
    split = source.split or (validation_split if validation else "train")
    try:
        dataset = datasets.load_dataset(hub_id, source.subset or subset, split=split)
    except Exception as error:  # hub, network and builder errors share no base class
        raise UserError(
            f"Cannot load split {split!r} of the data set {hub_id} ({first_line(error)}). Check "
            f"{section}.dataset_name, .subset and .split, or give a file as {section}.data_path."
        ) from error

    def read_rows() -> Iterator[Row]:
        return (replace(row, folder=Path()) for row in rows_of_batches(dataset.with_format("arrow").iter(1024), name))

    return f"{name} {dataset.split} {datasets_hub.fingerprint(dataset)}", read_rows


def find_files(data_path: str, validation: bool = False) -> list[Path]:
    """List one file, a folder's data files or a glob's matches, in the order of their names.

    In a saved `DatasetDict`, `validation` chooses the split. Raises `UserError` if there is no file.
    """
    path = Path(data_path).expanduser()
    if path.is_dir():
        files = _files_in_folder(path, validation)
    elif path.exists():
        if not path.is_file():
            raise UserError(f"{data_path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        files = [path]
    else:
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = sorted(match for match in matches if match.is_file())
    if not files:
        raise UserError(
            f"No data file at {data_path}. Set data_path to a file, folder or glob of "
            f"{', '.join(_DATA_SUFFIXES + _PROSE_SUFFIXES)}; a hub id goes in dataset_name."
        )
    return files


def _files_in_folder(folder: Path, validation: bool) -> list[Path]:
    # `save_to_disk` of `datasets` writes one of these two index files.
    splits_index = folder / "dataset_dict.json"
    shards_index = folder / "state.json"
    try:
        if splits_index.exists():
            splits = json.loads(splits_index.read_bytes())["splits"]
            for name in _VALIDATION_SPLITS if validation else ["train"]:
                if name in splits:
                    return _files_in_folder(folder / name, validation)
            raise UserError(f"{folder} has the splits {', '.join(splits)}. Set data_path to the folder of one.")
        if shards_index.exists():
            return [folder / shard["filename"] for shard in json.loads(shards_index.read_bytes())["_data_files"]]
        # "~$" begins the name of Excel's lock files.
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the folder {folder} ({first_line(error)}).") from error

    entries = [entry for entry in entries if entry.name not in _METADATA_FILES]
    files = [entry for entry in entries if _suffix(entry) in _DATA_SUFFIXES and entry.is_file()]
    files = files or [entry for entry in entries if _suffix(entry) in _WORKBOOK_SUFFIXES]  # `read_file` refuses these
    files = files or [entry for entry in entries if _is_document(entry)]
    skipped = [entry.name for entry in entries if entry not in files]
    if files and skipped:
        note(f"not reading {', '.join(skipped):.200} in {folder}.")

    validation_files = [file.name for file in files if _is_named_as_validation(file)]
    if 0 < len(validation_files) < len(files):
        raise UserError(
            f"{folder} holds {validation_files[0]} among other files, which would all be read as one set. "
            f"Choose with a glob, such as {folder}/*train*."
        )
    return files


def _is_document(path: Path) -> bool:
    stem = path.name.lower().partition(".")[0]
    return _suffix(path) in _PROSE_SUFFIXES and path.is_file() and stem not in _DESCRIPTION_STEMS


def _is_named_as_validation(path: Path) -> bool:
    return any(word in (*_VALIDATION_SPLITS, "eval") for word in re.split("[^a-z]+", path.name.lower()))


def _suffix(path: Path) -> str:
    """Return a file's suffix in lower case, ignoring a final .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, *, encoding: str | None = None, tables: TableOptions | None = None) -> Iterator[Row]:
    """Yield the rows of a file in any supported format.

    Args:
        path: The file. A text file may be gzipped.
        encoding: The value of `data.encoding`.
        tables: How to read CSV and TSV.

    Raises:
        UserError: The file cannot be read, or is malformed.
    """
    suffix = _suffix(path)
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if suffix in _WORKBOOK_SUFFIXES:
            raise UserError(f"{path} is a workbook of Excel or a similar program, which is not read. {_SAVE_AS_CSV}")
        if magic in (_ZIP_MAGIC, _OLD_OFFICE_MAGIC):
            raise UserError(f"{path} is an Excel workbook or an archive. Unpack an archive. {_SAVE_AS_CSV}")
        if suffix in _ARROW_SUFFIXES or (suffix not in _DATA_SUFFIXES and magic == _PARQUET_MAGIC):
            yield from read_arrow(path)
        elif suffix == ".npy":
            yield from read_npy(path)
        else:
            yield from _read_text_file(path, read_pieces(path, encoding), tables or TableOptions())
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}).") from error


def _read_text_file(path: Path, pieces: TextPieces, tables: TableOptions) -> Iterator[Row]:
    """Read a text file in the format that its suffix gives or, failing that, its opening lines."""
    suffix = _suffix(path)
    if suffix in _JSON_SUFFIXES:
        return read_json(path, pieces)
    if suffix in _DATA_SUFFIXES:
        return read_delimited(path, pieces, tables)

    pieces, lookahead = tee(pieces)
    from_first_text = dropwhile(str.isspace, (piece for _, piece in lookahead))
    opening_lines = list(islice(from_first_text, HEADER_SEARCH_LINES))
    opening = "".join(opening_lines)
    if suffix in _PROSE_SUFFIXES:
        if is_json(opening):
            return read_json(path, pieces)
        if not is_table(opening_lines, tables):
            return read_prose(path, pieces)
    elif opening.lstrip().startswith(("{", "[")):
        return read_json(path, pieces)
    return read_delimited(path, pieces, tables)
