"""NeMo's pre-packed `.npy`: an object array with a dict per pack.

Its body is a pickle. No name in it is ever imported, not even NumPy's, whose own loaders trust their state:
the few that an array needs resolve to the inert stand-ins here.
"""

import pickle
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from nemo_rl.data import rows
from nemo_rl.data.rows import Row
from nemo_rl.errors import UserError, first_line

_COLUMNS = ("input_ids", "loss_mask", "seq_start_id")


def read_npy(path: Path) -> Iterator[Row]:
    remedy = f"A .npy file must be an object array of dicts with {', '.join(_COLUMNS)}."
    try:
        with path.open("rb") as file:
            (major, _) = np.lib.format.read_magic(file)
            read_header = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
            (_, _, dtype) = read_header(file)
            if not dtype.hasobject:
                raise ValueError("it holds plain numbers")
            packs = _plain(_Unpickler(file).load())
        for number, pack in enumerate(packs, 1):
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


class _Pickled:
    """Records how NumPy would have been asked to build a dtype, an array or a scalar."""

    def __init__(self, kind: str, arguments: tuple[Any, ...]) -> None:
        self.kind, self.arguments = kind, arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.split(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype", "scalar"):
            return lambda *arguments: _Pickled(name, arguments)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data and was not loaded")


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
