"""Reading format 1 of the `state` folder, which earlier releases wrote with torch's distributed checkpointing.

That format is all pickles, and torch's reader would run whatever code they refer to. Here the index, the file
`.metadata`, may refer only to the classes that those releases put in it, and they are loaded as records without
behaviour. Each entry goes through `torch.load(weights_only=True)`.
"""

import io
import pickle
from functools import partial
from pathlib import Path
from typing import Any

import torch

from nemo_rl.base.worker_process import report_progress
from nemo_rl.nn.weight_files import Box, StoredTensor
from nemo_rl.policy.stored import Index

METADATA_FILE = ".metadata"
# The classes and functions that the index may refer to, by module. `_Record` stands in for them, so none is imported.
_ALLOWED_NAMES = {
    "torch.distributed.checkpoint.metadata": (
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "BytesStorageMetadata",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ),
    "torch.distributed.checkpoint.filesystem": ("_StorageInfo",),
    "torch.serialization": ("_get_layout",),
    "pathlib": ("PosixPath",),
}

# Where an entry's pickle lies: the keys "relative_path", "offset" and "length".
type _Location = dict[str, Any]


def read_index(folder: Path) -> Index:
    """Open a `state` folder of format 1. Raises `pickle.UnpicklingError` if it refers to an unexpected class."""
    with (folder / METADATA_FILE).open("rb") as file:
        metadata = _MetadataUnpickler(file).load().state
    locations: dict[tuple[str, Any], _Location] = {}  # by an entry's key, and the offsets of a tensor's part
    for address, location in metadata["storage_data"].items():
        locations[address.state["fqn"], address.state.get("offset")] = location.state

    index = Index()
    for key, entry in metadata["state_dict_metadata"].items():
        is_tensor = "size" in entry.state
        if not is_tensor:
            index.values[key] = _load_entry(folder, locations[key, None])
            continue
        index.shapes[key] = entry.state["size"]
        dtype, *_ = entry.state["properties"].state
        for chunk in entry.state["chunks"]:
            starts = chunk.state["offsets"]
            shape = chunk.state["sizes"]
            read = partial(_read_slice, folder, locations[key, starts], shape)
            index.parts.append((key, starts, StoredTensor(shape, dtype, read)))
    return index


def _read_slice(folder: Path, location: _Location, shape: tuple[int, ...], box: Box) -> torch.Tensor:
    report_progress()
    return _load_entry(folder, location).view(shape)[box]


def _load_entry(folder: Path, location: _Location) -> Any:
    with (folder / Path(location["relative_path"]).name).open("rb") as file:
        file.seek(location["offset"])
        try:
            return torch.load(io.BytesIO(file.read(location["length"])), "cpu", weights_only=True)
        except pickle.UnpicklingError:  # torch's message would advise loading it unsafely
            raise pickle.UnpicklingError(f"{location['relative_path']} holds more than plain values") from None


class _Record:
    """Stands in for any allowed class. It keeps the pickled state, and runs nothing."""

    state: Any = ()

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _MetadataUnpickler(pickle.Unpickler):
    """Loads the index without importing anything. It refuses all but `_ALLOWED_NAMES`, `torch.Size` and dtypes."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED_NAMES.get(module, ()):
            return _Record
        if module == "torch" and name == "Size":
            return tuple
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        raise pickle.UnpicklingError(f"it names {module}.{name}, which no checkpoint holds, and which was not loaded")
