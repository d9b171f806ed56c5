"""Writing a rank's parts of a checkpoint in a thread, while the worker goes on training."""

import json
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base import checksums, plain_json
from nemo_rl.errors import first_line
from nemo_rl.nn import memory
from nemo_rl.nn.weight_files import write_file
from nemo_rl.packing.plan import round_up
from nemo_rl.policy.stored import RANK_FILE, VALUES_FILE, Part

_ALIGNMENT = 64  # each tensor in the staging buffer starts at a multiple of this many bytes

# The staging buffer of the last finished save, if any, which the next save reuses. The page faults of new memory
# would take several times as long as the copy.
_spare: list[Tensor] = []


class BackgroundSave:
    """One rank's save, which begins when this object is made.

    The parts are copied to a staging buffer on the host, and a thread writes the copies. If the host has no room for
    the buffer, the constructor writes the parts themselves and waits.
    """

    def __init__(self, folder: str, parts: Sequence[Part], values: Mapping[str, Any] = {}) -> None:
        """Start to save `parts` and `values`, the entries that are not tensors. Only rank 0's `values` are stored."""
        self._folder = Path(folder)
        self._rank = dist.get_rank()
        self._values_json = plain_json.dumps(dict(values))
        parts = [part for part in parts if part.values.numel() or self._rank == 0]
        self._shapes = {part.key: part.shape for part in parts}
        tensors = {part.name: part.values.detach() for part in parts}
        sizes = [round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors.values()]
        buffer = _staging_buffer(sum(sizes))
        if buffer is not None:
            tensors = _copied(tensors, buffer.split(sizes))
        executor = ThreadPoolExecutor(max_workers=1)
        self._result = executor.submit(self._write, tensors, buffer)
        executor.shutdown(wait=buffer is None)

    def finish(self) -> dict[str, str] | str:
        """Wait for the save. Return the checksum of each file that this rank has written, or an error message."""
        return self._result.result()

    def _write(self, tensors: dict[str, Tensor], buffer: Tensor | None) -> dict[str, str] | str:
        rank_file = RANK_FILE.format(rank=self._rank)
        listing = {name: torch.empty_like(tensor, device="meta") for name, tensor in tensors.items()}
        try:
            self._folder.mkdir(exist_ok=True)
            metadata = {"shapes": json.dumps(self._shapes)}
            write_file(self._folder / rank_file, listing, map(tensors.pop, listing), metadata)
            written = [rank_file]
            if self._rank == 0:
                (self._folder / VALUES_FILE).write_bytes(self._values_json)
                written.append(VALUES_FILE)
            return checksums.of_files(self._folder, written)
        except OSError as error:
            return first_line(error)
        finally:
            _spare[:] = [] if buffer is None else [buffer]


def _staging_buffer(nbytes: int) -> Tensor | None:
    """Host memory for the copies, or None if they would take over half of what is free."""
    if _spare and len(_spare[0]) == nbytes:
        return _spare.pop()
    _spare.clear()
    if 2 * nbytes >= memory.free_host_bytes():
        return None
    return torch.empty(nbytes, dtype=torch.uint8, device="cpu")


def _copied(tensors: Mapping[str, Tensor], byte_ranges: Sequence[Tensor]) -> dict[str, Tensor]:
    """Copy each tensor into its range of the staging buffer, and return the copies."""
    return {
        name: byte_range[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for (name, tensor), byte_range in zip(tensors.items(), byte_ranges, strict=False)
    }
