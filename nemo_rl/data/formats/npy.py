"""NeMo's pre-packed `.npy`: an object array with a dict per pack.

Its body is a pickle. No name in it is ever imported, not even NumPy's, whose own loaders trust their state:
the few that an array needs resolve to the inert stand-ins here.
"""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nemo_rl.data import rows
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, first_line

_COLUMNS = ("input_ids", "loss_mask", "seq_start_id")
_LONGEST_NAME = 64


def read_npy(path: Path) -> Iterator[Row]:
    remedy = f"A .npy file must be an object array of dicts with {', '.join(_COLUMNS)}."
    try:
        for number, pack in enumerate(_packs(path), 1):
            origin = f"{path}, pack {number}"
            if missing := [name for name in _COLUMNS if not isinstance(pack, dict) or name not in pack]:
                raise UserError(f"{origin} has no {missing[0]}. {remedy}")
            columns = {name: _plain(pack[name]) for name in _COLUMNS}
            if (size := sum(map(len, columns.values()))) > rows.MAX_ROW_CHARACTERS:
                raise rows.too_large(origin)
            yield Row({name: list(map(_number, values)) for name, values in columns.items()}, origin, size)
    except UserError:
        raise
    except Exception as error:  # a broken pickle can raise anything
        raise UserError(f"Cannot read {path} ({first_line(error)}). {remedy}") from error


def _packs(path: Path) -> Iterator[Any]:
    """One at a time, unless a pack refers to a list of an earlier one. Only reading the whole file resolves that."""
    given = 0
    try:
        with _at_the_body(path) as file:
            for given, pack in enumerate(_StreamingUnpickler(file).packs(), 1):  # noqa: B007
                yield pack
    except _Forgotten:
        with _at_the_body(path) as file:
            yield from _plain(_Unpickler(file).load())[given:]


@contextmanager
def _at_the_body(path: Path) -> Iterator[BinaryIO]:
    with path.open("rb") as file:
        (major, _) = np.lib.format.read_magic(file)
        read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
        if not read_header(file)[2].hasobject:
            raise ValueError("it holds plain numbers")
        yield file


class _Pickled:
    """Records how NumPy would have been asked to build a dtype, an array or a scalar."""

    def __init__(self, kind: str, arguments: tuple[Any, ...]) -> None:
        self.kind, self.arguments = kind, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _find_class(_: object, module: str, name: str) -> Any:
    if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype", "scalar"):
        return lambda *arguments: _Pickled(name, arguments)
    raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data and was not loaded")


class _Unpickler(pickle.Unpickler):
    find_class = _find_class


class _Forgotten(Exception):
    pass


class _Memo(dict[int, Any]):
    """What a pickle may refer back to. It keeps only what every pack shares: names, classes and dtypes."""

    count = 0

    def __len__(self) -> int:  # from which the next entry gets its number
        return self.count

    def __setitem__(self, number: int, value: Any) -> None:
        self.count += 1
        is_small = isinstance(value, str | bytes) and len(value) <= (_LONGEST_NAME if isinstance(value, str) else 1)
        if is_small or callable(value) or getattr(value, "kind", None) == "dtype":
            super().__setitem__(number, value)

    def __missing__(self, number: int) -> Any:
        raise _Forgotten


class _StreamingUnpickler(pickle._Unpickler):
    """Python's own, stepped here, as the one in C can only return the whole."""

    find_class = _find_class

    def packs(self: Any) -> Iterator[Any]:
        self._unframer = pickle._Unframer(self._file_read, self._file_readline)  # type: ignore[attr-defined]
        self.read, self.readinto, self.readline = self._unframer.read, self._unframer.readinto, self._unframer.readline
        self.metastack, self.stack, self.memo = list[Any](), list[Any](), _Memo()
        self.append = self.stack.append
        while (code := self.read(1)) != pickle.STOP:
            if not code:
                raise EOFError("it is cut short")
            # Inside the array's state and a batch of its list, a new dict means that the packs before it are whole.
            if code == pickle.EMPTY_DICT and len(self.metastack) == 2 and isinstance(self.metastack[1][-1], list):
                for whole in (self.metastack[1][-1], self.stack):
                    yield from whole
                    whole.clear()
            self.dispatch[code[0]](self)
        yield from _plain(self.stack.pop())


def _plain(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, _Pickled) or value.kind != "_reconstruct":
        raise ValueError(f"it has a {type(value).__name__} where a list should be")
    *_, dtype, _, data = value.state
    return data if isinstance(data, list) else _numbers(dtype, data)


def _number(value: Any) -> int | float:
    if isinstance(value, _Pickled) and value.kind == "scalar":
        (value,) = _numbers(*value.arguments)
    if not isinstance(value, int | float):
        raise ValueError(f"it has a {type(value).__name__} where a number should be")
    return value


def _numbers(dtype: _Pickled, data: bytes) -> list[Any]:
    code = f"{dtype.state[1]}{dtype.arguments[0]}"
    if not re.fullmatch("[<>|=][biuf][1248]", code):
        raise ValueError("it has an array of something other than numbers")
    return np.frombuffer(data, code).tolist()
