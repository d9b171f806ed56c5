"""Where rows come from: files, a data set on the hub, Python objects or the built-in task.

`open_train` and `open_validation` turn the `data` section into a `Source`. For files, `find_files` expands the
`data_path`, and `read_file` chooses the reader in `formats/` for each.
"""

import glob
import hashlib
import json
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import dropwhile, islice, tee
from pathlib import Path

from nemo_rl.base.section import FROM_PYTHON
from nemo_rl.base.streams import note
from nemo_rl.compat import datasets_hub
from nemo_rl.data.arithmetic import arithmetic, arithmetic_pairs
from nemo_rl.data.columns import CHOSEN_COLUMNS, CONVERSATION_COLUMNS, KNOWN_COLUMNS, ColumnKeys, PromptTemplate
from nemo_rl.data.config import ARITHMETIC, DataConfig, PairDataConfig, SFTDataConfig, SourceConfig
from nemo_rl.data.formats.arrow import read_arrow, rows_of_batches
from nemo_rl.data.formats.delimited import HEADER_SEARCH_LINES, TableOptions, is_table, read_delimited
from nemo_rl.data.formats.json import is_json, read_json
from nemo_rl.data.formats.npy import read_npy
from nemo_rl.data.formats.text import TextPieces, read_pieces, read_prose
from nemo_rl.data.rows import MemoryRows, Row
from nemo_rl.errors import UserError, first_line

# Hub data sets that come with validation rows. A name maps to the hub id, the default subset and the validation split.
_GSM8K = ("openai/gsm8k", "main", "test")
KNOWN_DATA_SETS = {"gsm8k": _GSM8K, "openai/gsm8k": _GSM8K}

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
    """The rows of `data.train` or `data.validation`, not yet read."""

    name: str  # its path or hub id, for messages
    keys: ColumnKeys
    identity: str  # changes whenever the rows do. It is part of the cache's key
    rows: _RowReader  # each call reads them from the start


def open_train(config: DataConfig, given: MemoryRows | None = None, usual_columns: bool = True) -> Source:
    """Open the source of the training rows.

    Args:
        config: The `data` section.
        given: The rows, if the caller gives them as Python objects.
        usual_columns: The converter's `reads_usual_columns`.

    Raises:
        UserError: The source does not exist, or cannot be read.
    """
    return _open(config, config.train, validation=False, given=given, usual_columns=usual_columns)


def open_validation(config: DataConfig, given: MemoryRows | None = None, usual_columns: bool = True) -> Source | None:
    """Open the configured validation rows, or else those that come with a known training set. None if there are none.

    The arguments and errors are those of `open_train`.
    """
    train = config.train
    if config.validation.name:
        return _open(config, config.validation, validation=True, given=given, usual_columns=usual_columns)
    is_known = train.name in (ARITHMETIC, *KNOWN_DATA_SETS) and not train.data_path
    trains_on_train_split = (train.split or "train").startswith("train")  # other splits may overlap validation
    if is_known and trains_on_train_split and not train.split_validation_size:
        same_data_set = train.model_copy(update={"split": None})
        return _open(config, same_data_set, validation=True, given=None, usual_columns=usual_columns)
    return None


def _open(
    data: DataConfig, source: SourceConfig, validation: bool, given: MemoryRows | None, usual_columns: bool
) -> Source:
    section = "data.validation" if validation else "data.train"
    read_rows: _RowReader
    if source.data_path == FROM_PYTHON:
        if given is None:
            raise UserError(f"{section}.data_path={FROM_PYTHON} stands for rows. Pass them from Python again.")
        identity = given.digest()
        read_rows = given.__iter__
    elif source.data_path:
        files = find_files(source.data_path, validation)
        identity, read_rows = _open_files(files, data.encoding, _table_options(data, source, usual_columns))
    elif source.name == ARITHMETIC:
        if not usual_columns:
            key = "data.train" if data.train.name == ARITHMETIC else section
            raise UserError(f"The built-in task has no rows for this algorithm. Set {key}.data_path to your data.")
        identity, read_rows = _open_built_in(validation, as_pairs=isinstance(data, PairDataConfig))
    else:
        identity, read_rows = _open_hub(source, validation, section)

    input_key = source.input_key
    output_key = source.output_key
    if validation and data.validation.name:
        # Validation rows are read with the training rows' keys, if they have those columns.
        first_row = next(read_rows(), None)
        input_key = input_key or _if_column_of(first_row, data.train.input_key)
        output_key = output_key or _if_column_of(first_row, data.train.output_key)
    keys = ColumnKeys(
        section=section,
        input_key=input_key,
        output_key=output_key,
        system_key=data.system_key,
        template=PromptTemplate.read(data.prompt_template) if data.prompt_template else None,
        allow_unused_columns=bool(data.allow_unused_columns),
        keep_tool_text=bool(data.keep_tool_text),
    )
    if not data.allow_suspect_rows:
        return Source(str(source.name), keys, identity, read_rows)

    def read_allowing_suspect_rows() -> Iterator[Row]:
        return (replace(row, allow_suspect=True) for row in read_rows())

    return Source(str(source.name), keys, f"{identity} suspect", read_allowing_suspect_rows)


def _if_column_of(row: Row | None, name: str | None) -> str | None:
    """Return `name` if the row has such a column, or else None."""
    return name if row and name and row.find(name.strip().lower()) else None


def _table_options(data: DataConfig, source: SourceConfig, usual_columns: bool) -> TableOptions:
    """Collect the column names that this job expects, by which a reader finds a table's header."""
    names = [source.input_key, source.output_key, data.train.input_key, data.train.output_key]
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
        allow_any_header=not usual_columns,
    )


def _open_files(files: list[Path], encoding: str | None, tables: TableOptions) -> tuple[str, _RowReader]:
    """Return the `identity` and the `rows` of a `Source` that reads these files."""

    def read_rows() -> Iterator[Row]:
        for file in files:
            yield from read_file(file, encoding=encoding, tables=tables)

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


def _open_hub(source: SourceConfig, validation: bool, section: str) -> tuple[str, _RowReader]:
    import datasets  # slow to import, and most runs do not need it

    datasets_hub.disable_download_counts()
    hub_id, subset, validation_split = KNOWN_DATA_SETS.get(str(source.name), (source.name, None, "validation"))
    split = source.split or (validation_split if validation else "train")
    try:
        dataset = datasets.load_dataset(hub_id, source.subset or subset, split=split)
    except Exception as error:  # hub, network and builder errors share no base class
        raise UserError(
            f"Cannot load split {split!r} of the data set {hub_id} ({first_line(error)}). Check "
            f"{section}.dataset_name, .subset and .split, or give a file as {section}.data_path."
        ) from error

    def read_rows() -> Iterator[Row]:
        return rows_of_batches(dataset.with_format("arrow").iter(1024), str(source.name))

    return f"{source.name} {dataset.split} {datasets_hub.fingerprint(dataset)}", read_rows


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
