"""A file of records that is read one record at a time, so that none has to stay in memory.

It holds the records, then their offsets, then a JSON summary, then the positions of those two.
"""

import json
import os
import shutil
import struct
import tempfile
import weakref
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from nemo_rl.data.order import Subset

_OFFSET, _PAIR = struct.Struct("<Q"), struct.Struct("<QQ")


class Store[T](Sequence[T]):
    def __init__(self, path: Path, decode: Callable[[bytes], T]) -> None:
        """Open the file. Raise OSError or ValueError unless it is complete."""
        self._file, self._decode = os.open(path, os.O_RDONLY), decode
        weakref.finalize(self, os.close, self._file)
        end = os.fstat(self._file).st_size - _PAIR.size
        self._index, summary = _PAIR.unpack(self._read(end, end + _PAIR.size))
        if not self._index < summary < end:
            raise ValueError(f"{path} is cut short")
        self._count = (summary - self._index) // _OFFSET.size - 1
        self.summary: dict[str, Any] = json.loads(self._read(summary, end))

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Subset(self, range(self._count)[index])
        return self._decode(self._read(*self._span(index)))

    def head(self, index: int, size: int) -> bytes:
        """The first bytes of a record, without reading the rest."""
        start, _ = self._span(index)
        return self._read(start, start + size)

    def _span(self, index: int) -> tuple[int, int]:
        entry = self._index + range(self._count)[index] * _OFFSET.size
        return _PAIR.unpack(self._read(entry, entry + _PAIR.size))

    def _read(self, start: int, end: int) -> bytes:
        return os.pread(self._file, end - start, start)


def write_store(path: Path, records: Iterable[bytes], summarise: Callable[[], dict[str, Any]]) -> None:
    """Write the records to a file, atomically. `summarise` is called after the last record."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete_on_close=False) as file,
        tempfile.TemporaryFile(dir=path.parent) as offsets,
    ):
        end = 0
        offsets.write(_OFFSET.pack(end))
        for record in records:
            end += file.write(record)
            offsets.write(_OFFSET.pack(end))
        offsets.seek(0)
        shutil.copyfileobj(offsets, file)
        file.write(json.dumps(summarise()).encode() + _PAIR.pack(end, file.tell()))
        file.flush()
        os.fsync(file.fileno())
        os.replace(file.name, path)
