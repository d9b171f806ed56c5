"""Format 1 of the `state` folder, which torch's distributed checkpointing wrote, and which is all pickles.

torch's own reader would run whatever they name. Here the index admits only the classes that those releases put in it,
as stand-ins without behaviour, and each entry goes through torch's loader for plain weights.
"""

import io
import pickle
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nemo_rl.base import progress
from nemo_rl.nn.weight_files import Box, StoredTensor

METADATA = ".metadata"
_DCP = "torch.distributed.checkpoint."
_ADMITTED = {
    f"{_DCP}metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "BytesStorageMetadata", "TensorStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    f"{_DCP}filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath",),
}

# The shape of each tensor, the entries that are no tensors, and each stored part with its key and its starts.
type Opened = tuple[dict[str, tuple[int, ...]], dict[str, Any], list[tuple[str, Sequence[int], StoredTensor]]]


def open_state(folder: Path) -> Opened:
    with (folder / METADATA).open("rb") as file:
        index = _IndexUnpickler(file).load().state
    places = {(key.state["fqn"], key.state.get("offset")): own.state for key, own in index["storage_data"].items()}
    shapes, values, parts = {}, {}, []
    for key, entry in index["state_dict_metadata"].items():
        if "size" not in entry.state:
            values[key] = _load(folder, places[key, None])
            continue
        shapes[key], (dtype, *_) = entry.state["size"], entry.state["properties"].state
        for chunk in (own.state for own in entry.state["chunks"]):
            read = partial(_read, folder, places[key, chunk["offsets"]], chunk["sizes"])
            parts.append((key, chunk["offsets"], StoredTensor(chunk["sizes"], dtype, read)))
    return shapes, values, parts


def _read(folder: Path, place: dict[str, Any], shape: tuple[int, ...], box: Box) -> torch.Tensor:
    progress.advance()
    return _load(folder, place).view(shape)[box]


def _load(folder: Path, place: dict[str, Any]) -> Any:
    with (folder / Path(place["relative_path"]).name).open("rb") as file:
        file.seek(place["offset"])
        try:
            return torch.load(io.BytesIO(file.read(place["length"])), "cpu", weights_only=True)
        except pickle.UnpicklingError:  # whose message advises loading it all the same
            raise pickle.UnpicklingError(f"{place['relative_path']} holds more than plain values") from None


class _Inert:
    state: Any = ()

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _IndexUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ADMITTED.get(module, ()):
            return _Inert
        if module == "torch" and (name == "Size" or isinstance(vars(torch).get(name), torch.dtype)):
            return tuple if name == "Size" else vars(torch)[name]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint holds, and which was not loaded")
