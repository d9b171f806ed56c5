"""Parquet files, and the Arrow files that `datasets` saves and caches."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from nemo_rl.data import rows
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, first_line

_BATCH_ROWS = 128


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
            for columns in batch.to_pylist(maps_as_pydicts="lossy"):
                number += 1
                rows.check_depth(columns, origin := f"{name}, row {number}")
                yield Row(columns, origin, size // len(batch), null_filled=True)
