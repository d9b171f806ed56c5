"""Reading NeMo's pre-packed `.npy` files: an object array with a dict of token ids for each pack of sequences.

The body of such a file is a pickle, which could run code. So the classes and functions that a pickle names are never
imported. That includes NumPy's, which do not validate the pickled data. The few NumPy names that an array needs resolve
to stand-ins that only record their arguments, and this module decodes the arguments itself.
"""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from nemo_rl.compat.python_parsers import SteppedUnpickler
from nemo_rl.data.rows import MAX_ROW_CHARACTERS, Row, too_large
from nemo_rl.errors import UserError, first_line

_COLUMNS = ("input_ids", "loss_mask", "seq_start_id")
_LONGEST_NAME = 64  # `_SmallMemo` keeps strings of up to this length, as they may be dict keys or class names


def read_npy(path: Path) -> Iterator[Row]:
    """Yield a row for each pack, with lists of numbers in the columns `input_ids`, `loss_mask` and `seq_start_id`."""
    remedy = f"A .npy file must be an object array of dicts with {', '.join(_COLUMNS)}."
    try:
        for number, pack in enumerate(_read_packs(path), 1):
            origin = f"{path}, pack {number}"
            for name in _COLUMNS:
                if not isinstance(pack, dict) or name not in pack:
                    raise UserError(f"{origin} has no {name}. {remedy}")
            columns = {name: _to_list(pack[name]) for name in _COLUMNS}
            size = sum(map(len, columns.values()))
            if size > MAX_ROW_CHARACTERS:
                raise too_large(origin)
            yield Row({name: list(map(_to_number, values)) for name, values in columns.items()}, origin, size)
    except UserError:
        raise
    except Exception as error:  # a broken pickle can raise anything
        raise UserError(f"Cannot read {path} ({first_line(error)}). {remedy}") from error


def _read_packs(path: Path) -> Iterator[Any]:
    """Unpickle one pack at a time. If a pack shares a list with an earlier one, fall back to loading the whole file."""
    yielded = 0
    try:
        with _open_at_pickle(path) as file:
            for pack in _StreamingUnpickler(file).packs():
                yielded += 1
                yield pack
    except _NotInMemo:
        with _open_at_pickle(path) as file:
            yield from _to_list(_SafeUnpickler(file).load())[yielded:]


@contextmanager
def _open_at_pickle(path: Path) -> Iterator[BinaryIO]:
    """Open a .npy file, and read past its header."""
    with path.open("rb") as file:
        major_version, _ = np.lib.format.read_magic(file)
        if major_version == 1:
            _, _, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            _, _, dtype = np.lib.format.read_array_header_2_0(file)
        if not dtype.hasobject:
            raise ValueError("it holds plain numbers")
        yield file


class _NumpyStandIn:
    """Records how NumPy would have been asked to build a dtype, an array or a scalar."""

    def __init__(self, kind: str, arguments: tuple[Any, ...]) -> None:
        self.kind = kind  # the name of NumPy's function or class
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _find_class(unpickler: object, module: str, name: str) -> Any:
    """Replace pickle's import of `module.name`: return a stand-in for NumPy's array builders, and refuse all else."""
    if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype", "scalar"):
        return lambda *arguments: _NumpyStandIn(name, arguments)
    raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data and was not loaded")


class _SafeUnpickler(pickle.Unpickler):
    """Loads a whole pickle at once, without importing anything."""

    find_class = _find_class


class _NotInMemo(Exception):
    """The pickle refers back to a value that `_SmallMemo` did not keep."""


class _SmallMemo(dict[int, Any]):
    """The values that a pickle may refer back to. It keeps only what all packs share: names, classes and dtypes."""

    offered = 0  # how many values the unpickler has stored, including the dropped ones

    def __len__(self) -> int:  # the unpickler takes this as the number of the next entry
        return self.offered

    def __setitem__(self, number: int, value: Any) -> None:
        self.offered += 1
        is_name = isinstance(value, str) and len(value) <= _LONGEST_NAME
        is_type_code = isinstance(value, bytes) and len(value) <= 1
        if is_name or is_type_code or callable(value) or getattr(value, "kind", None) == "dtype":
            super().__setitem__(number, value)

    def __missing__(self, number: int) -> Any:
        raise _NotInMemo


class _StreamingUnpickler(SteppedUnpickler):
    """Takes each pack out of the half-built array as soon as it is complete, so that memory stays bounded."""

    find_class = _find_class

    def packs(self) -> Iterator[Any]:
        for opcode in self.steps(_SmallMemo()):
            # Each MARK opcode opens a nested group of values, and `metastack` has one entry per open group. The first
            # group is the array's state, which ends with the list of packs. The second is a batch of packs to append
            # to that list. A dict that starts at this depth is a new pack, so all earlier packs are complete.
            if opcode == pickle.EMPTY_DICT and len(self.metastack) == 2 and isinstance(self.metastack[1][-1], list):
                earlier_batches = self.metastack[1][-1]
                for complete_packs in (earlier_batches, self.stack):
                    yield from complete_packs
                    complete_packs.clear()
        yield from _to_list(self.stack.pop())


def _to_list(value: Any) -> list[Any]:
    """Convert a list, a tuple or the stand-in of an array to a list."""
    if isinstance(value, list | tuple):
        return list(value)
    if not isinstance(value, _NumpyStandIn) or value.kind != "_reconstruct":
        raise ValueError(f"it has a {type(value).__name__} where a list should be")
    *_, dtype, _, data = value.state
    return data if isinstance(data, list) else _decode_numbers(dtype, data)


def _to_number(value: Any) -> int | float:
    """Convert a Python number or the stand-in of a NumPy scalar to a number."""
    if isinstance(value, _NumpyStandIn) and value.kind == "scalar":
        (value,) = _decode_numbers(*value.arguments)
    if not isinstance(value, int | float):
        raise ValueError(f"it has a {type(value).__name__} where a number should be")
    return value


def _decode_numbers(dtype: _NumpyStandIn, data: bytes) -> list[Any]:
    """Decode the raw bytes of an array or a scalar, if its dtype is bool, integer or float."""
    byte_order = dtype.state[1]
    type_code = f"{byte_order}{dtype.arguments[0]}"  # such as <i8
    if not re.fullmatch("[<>|=][biuf][1248]", type_code):
        raise ValueError("it has an array of something other than numbers")
    return np.frombuffer(data, type_code).tolist()
