"""Reading Parquet files, the Arrow files that `datasets` saves, and the Arrow batches of a hub data set.

pyarrow is imported inside the functions, since it is slow to import and most runs do without it.
"""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from nemo_rl.chat.values import check_depth
from nemo_rl.data.rows import MAX_ROW_CHARACTERS, Row, too_large
from nemo_rl.errors import UserError, first_line

_BATCH_ROWS = 128
# What Arrow raises for a value that Python cannot hold: a year past 9999, an unknown time zone, or a struct that
# names a field twice.
_CONVERSION_ERRORS = (OverflowError, ValueError, KeyError)


def read_arrow(path: Path) -> Iterator[Row]:
    """Yield the rows of a Parquet file, or of an Arrow file in either its random-access or its streaming format."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pa.OSFile(str(path)) as file:  # a memory map would keep what has been read resident
            magic = file.read(6)
            file.seek(0)
            if magic.startswith(b"PAR1") or path.suffix.lower() == ".parquet":
                parquet = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
                batches = parquet.iter_batches(_BATCH_ROWS, use_threads=False)
            elif magic == b"ARROW1":
                reader = pa.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pa.ipc.open_stream(file)
            yield from rows_of_batches(batches, str(path))
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {path} ({first_line(error)}). Check that the file is complete.") from error


def rows_of_batches(batches: Iterable[Any], source_name: str) -> Iterator[Row]:
    """Yield the rows of Arrow record batches or tables, converting only a few to Python at a time."""
    rows_read = 0
    for whole_batch in batches:
        for start in range(0, len(whole_batch), _BATCH_ROWS):
            batch = whole_batch.slice(start, _BATCH_ROWS)
            batch_bytes = batch.nbytes
            if batch_bytes > MAX_ROW_CHARACTERS:
                for index in range(len(batch)):
                    if batch.slice(index, 1).nbytes > MAX_ROW_CHARACTERS:
                        raise too_large(f"{source_name}, row {rows_read + index + 1}")
            for columns in _batch_to_dicts(batch):
                rows_read += 1
                origin = f"{source_name}, row {rows_read}"
                check_depth(columns, origin)
                yield Row(columns, origin, size=batch_bytes // len(batch), null_filled=True)


def _batch_to_dicts(batch: Any) -> list[dict[str, Any]]:
    with warnings.catch_warnings(action="ignore"):  # Arrow warns of each key that a map repeats. The last value counts
        columns = dict(zip(batch.schema.names, map(_column_to_list, batch.columns), strict=True))
    rows = []
    for index in range(len(batch)):
        rows.append({name: values[index] for name, values in columns.items()})
    return rows


def _column_to_list(column: Any) -> list[Any]:
    if _converts_to_plain_values(column.type):
        with suppress(*_CONVERSION_ERRORS):
            return column.to_pylist(maps_as_pydicts="lossy")
    return [_scalar_to_python(scalar) for scalar in column]


def _converts_to_plain_values(data_type: Any) -> bool:
    """Whether Arrow converts this type to Python values that can be cached, and hashed as JSON."""
    from pyarrow import types

    if types.is_dictionary(data_type):
        data_type = data_type.value_type
    else:
        data_type = getattr(data_type, "storage_type", data_type)  # of an extension type
    if types.is_interval(data_type):
        return False
    if types.is_map(data_type) and not (types.is_string(data_type.key_type) or types.is_integer(data_type.key_type)):
        return False
    return all(_converts_to_plain_values(data_type.field(index).type) for index in range(data_type.num_fields))


def _scalar_to_python(scalar: Any) -> Any:
    """Convert a scalar as Arrow does, except for keys that JSON cannot hold and times that Python cannot."""
    import pyarrow as pa

    if not scalar.is_valid:
        return None
    match scalar:
        case pa.MapScalar():
            keys, values = scalar.values.flatten()
            entries = zip(map(_scalar_to_python, keys), map(_scalar_to_python, values), strict=True)
            return {key if isinstance(key, str | int | float) else str(key): value for key, value in entries}
        case pa.ListScalar():
            return [_scalar_to_python(member) for member in scalar.values]
        case pa.StructScalar():
            return {field.name: _scalar_to_python(scalar[index]) for index, field in enumerate(scalar.type)}
        case pa.DictionaryScalar() | pa.UnionScalar() | pa.RunEndEncodedScalar():
            return _scalar_to_python(scalar.value)
        case pa.MonthDayNanoIntervalScalar():
            return tuple(scalar.as_py())
        case pa.ExtensionScalar():
            with suppress(*_CONVERSION_ERRORS):
                if _converts_to_plain_values(scalar.type):
                    return scalar.as_py(maps_as_pydicts="lossy")
            return _scalar_to_python(scalar.value)
    if pa.types.is_temporal(scalar.type):
        with suppress(*_CONVERSION_ERRORS):
            return scalar.as_py()
        return {str(scalar.type): scalar.value}  # a dict, since text could be learned as a reply
    return scalar.as_py()
