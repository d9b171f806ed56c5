"""Parquet files, and the Arrow files that `datasets` saves and caches."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.data import rows
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, first_line

_BATCH_ROWS = 128
# Raised for a year past 9999, an unknown time zone, or a struct that names a field twice.
_NO_PYTHON_VALUE = (OverflowError, ValueError, KeyError)


def read_arrow(path: Path) -> Iterator[Row]:
    import pyarrow as pa  # slow to import, and most runs do without
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as file:  # a memory map would keep what has been read resident
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
                parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
            elif magic == b"ARROW1":
                indexed = pa.ipc.open_file(file)
                batches = map(indexed.get_batch, range(indexed.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            yield from rows_of_batches(batches, str(path))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Check that the file is complete.") from error


def rows_of_batches(batches: Iterable[Any], name: str) -> Iterator[Row]:
    number = 0
    for whole in batches:
        for start in range(0, len(whole), _BATCH_ROWS):
            batch = whole.slice(start, _BATCH_ROWS)
            size = batch.nbytes
            if size > rows.MAX_ROW_CHARACTERS:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > rows.MAX_ROW_CHARACTERS:
                        raise rows.too_large(f"{name}, row {number + index + 1}")
            for columns in _to_python(batch):
                number += 1
                rows.check_depth(columns, origin := f"{name}, row {number}")
                yield Row(columns, origin, size // len(batch), null_filled=True)


def _to_python(batch: Any) -> list[dict[str, Any]]:
    with warnings.catch_warnings(action="ignore"):  # one for each key that a map repeats; the last value counts
        columns = dict(zip(batch.schema.names, map(_values, batch.columns), strict=True))
    return [{name: values[index] for name, values in columns.items()} for index in range(len(batch))]


def _values(column: Any) -> list[Any]:
    if _is_plain(column.type):
        with suppress(*_NO_PYTHON_VALUE):
            return column.to_pylist(maps_as_pydicts="lossy")
    return [_value(scalar) for scalar in column]


def _is_plain(kind: Any) -> bool:
    """Whether Arrow's own values of this type can be cached, and digested as JSON."""
    from pyarrow import types

    kind = kind.value_type if types.is_dictionary(kind) else getattr(kind, "storage_type", kind)
    if types.is_map(kind) and not (types.is_string(kind.key_type) or types.is_integer(kind.key_type)):
        return False
    return not types.is_interval(kind) and all(_is_plain(kind.field(n).type) for n in range(kind.num_fields))


def _value(scalar: Any) -> Any:
    """Convert a scalar as Arrow does, except for keys that JSON cannot hold and times that Python cannot."""
    import pyarrow as pa

    match scalar:
        case _ if not scalar.is_valid:
            return None
        case pa.MapScalar():
            keys, values = (map(_value, part) for part in scalar.values.flatten())
            return {k if isinstance(k, str | int | float) else str(k): v for k, v in zip(keys, values, strict=True)}
        case pa.ListScalar():
            return [_value(item) for item in scalar.values]
        case pa.StructScalar():
            return {field.name: _value(scalar[index]) for index, field in enumerate(scalar.type)}
        case pa.DictionaryScalar() | pa.UnionScalar() | pa.RunEndEncodedScalar():
            return _value(scalar.value)
        case pa.MonthDayNanoIntervalScalar():
            return tuple(scalar.as_py())
        case pa.ExtensionScalar():
            with suppress(*_NO_PYTHON_VALUE):
                if _is_plain(scalar.type):
                    return scalar.as_py(maps_as_pydicts="lossy")
            return _value(scalar.value)
        case _ if pa.types.is_temporal(scalar.type):
            with suppress(*_NO_PYTHON_VALUE):
                return scalar.as_py()
            return {str(scalar.type): scalar.value}  # not text, which could be learned as a reply
    return scalar.as_py()
