"""Finding the files that a `data_path` names, and reading each by its format."""

import glob
import json
import re
import zlib
from collections.abc import Collection, Iterator
from itertools import dropwhile, islice, tee
from pathlib import Path

from nemo_rl.base.streams import note
from nemo_rl.data.formats.arrow import read_arrow
from nemo_rl.data.formats.delimited import HEADER_SEARCH_LINES, is_table, read_delimited
from nemo_rl.data.formats.json import is_json, read_json
from nemo_rl.data.formats.npy import read_npy
from nemo_rl.data.formats.prose import read_prose
from nemo_rl.data.formats.text import TextPieces, read_pieces
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, first_line

_JSON, _DELIMITED, _ARROW = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv"), (".parquet", ".arrow")
_SUFFIXES = (*_JSON, *_DELIMITED, *_ARROW, ".npy")
_PROSE = (".txt", ".text", ".md")
_ABOUT_THE_DATA = ("readme", "license", "licence")
_HELD_OUT = ("validation", "val", "valid", "dev", "test")
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")
_ZIP, _OLD_OFFICE, _PARQUET = b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"PAR1"  # the first bytes of such files
_SAVE_AS_CSV = 'Save the sheet from Excel as "CSV UTF-8", and set data_path to that file.'
_NOT_DATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json")


def find_files(data_path: str, validation: bool = False) -> list[Path]:
    """List one file, a folder's data files or a glob's matches, in the order of their names."""
    path = Path(data_path).expanduser()
    if path.is_dir():
        files = _in_folder(path, validation)
    elif path.exists():
        if not path.is_file():
            raise UserError(f"{data_path} is a pipe or a device, which cannot be read twice. Save it to a file.")
        files = [path]
    else:
        files = sorted(filter(Path.is_file, map(Path, glob.glob(str(path), recursive=True))))
    if not files:
        raise UserError(
            f"No data file at {data_path}. Set data_path to a file, folder or glob of "
            f"{', '.join(_SUFFIXES + _PROSE)}; a hub id goes in dataset_name."
        )
    return files


def read_file(
    path: Path,
    known_columns: Collection[str] = (),
    encoding: str | None = None,
    lone_columns: Collection[str] = (),
    keep_totals: bool = False,
) -> Iterator[Row]:
    """Yield a file's rows. `known_columns` help to find a header; one of `lone_columns` may be a `.txt`'s only one."""
    suffix = _suffix(path)
    try:
        with path.open("rb") as file:
            magic = file.read(4)
        if suffix in _WORKBOOKS:
            raise UserError(f"{path} is a workbook of Excel or a similar program, which is not read. {_SAVE_AS_CSV}")
        if magic in (_ZIP, _OLD_OFFICE):
            raise UserError(f"{path} is an Excel workbook or an archive. Unpack an archive. {_SAVE_AS_CSV}")
        if suffix in _ARROW or (suffix not in _SUFFIXES and magic == _PARQUET):
            yield from read_arrow(path)
        elif suffix == ".npy":
            yield from read_npy(path)
        else:
            yield from _read_text(path, read_pieces(path, encoding), known_columns, lone_columns, keep_totals)
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}).") from error


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _read_text(
    path: Path, pieces: TextPieces, known: Collection[str], lone: Collection[str], keep_totals: bool
) -> Iterator[Row]:
    """Read a text file in the format that its suffix gives or, failing that, its opening lines."""
    if (suffix := _suffix(path)) in _SUFFIXES:
        return read_json(path, pieces) if suffix in _JSON else read_delimited(path, pieces, known, keep_totals)
    pieces, ahead = tee(pieces)
    opening = list(islice(dropwhile(str.isspace, (piece for _, piece in ahead)), HEADER_SEARCH_LINES))
    text = "".join(opening)
    if is_json(text) if suffix in _PROSE else text.lstrip().startswith(("{", "[")):
        return read_json(path, pieces)
    if suffix in _PROSE and not is_table(opening, known, lone):
        return read_prose(path, pieces)
    return read_delimited(path, pieces, known, keep_totals)


def _in_folder(folder: Path, validation: bool) -> list[Path]:
    try:
        if (index := folder / "dataset_dict.json").exists():
            splits = json.loads(index.read_bytes())["splits"]
            wanted = [name for name in (_HELD_OUT if validation else ["train"]) if name in splits]
            if not wanted:
                raise UserError(f"{folder} has the splits {', '.join(splits)}. Set data_path to the folder of one.")
            return _in_folder(folder / wanted[0], validation)
        if (index := folder / "state.json").exists():
            return [folder / entry["filename"] for entry in json.loads(index.read_bytes())["_data_files"]]
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith((".", "~$")))
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError) as error:
        raise UserError(f"Cannot read the folder {folder} ({first_line(error)}).") from error
    files = [file for file in entries if _suffix(file) in _SUFFIXES and file.is_file() and file.name not in _NOT_DATA]
    files = files or [file for file in entries if _suffix(file) in _WORKBOOKS]  # to be refused by name
    files = files or [file for file in entries if _is_document(file)]
    others = [entry.name for entry in entries if entry not in files and entry.name not in _NOT_DATA]
    if files and others:
        note(f"not reading {', '.join(others):.200} in {folder}.")
    held = [file.name for file in files if {*re.split("[^a-z]+", file.name.lower())} & {*_HELD_OUT, "eval"}]
    if 0 < len(held) < len(files):
        raise UserError(
            f"{folder} holds {held[0]} among other files, which would all be read as one set. "
            f"Choose with a glob, such as {folder}/*train*."
        )
    return files


def _is_document(file: Path) -> bool:
    return _suffix(file) in _PROSE and file.is_file() and file.name.lower().partition(".")[0] not in _ABOUT_THE_DATA
