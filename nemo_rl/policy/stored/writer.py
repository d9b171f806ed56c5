"""Writing a rank's parts of a checkpoint while it goes on training."""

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
from nemo_rl.policy.stored.parts import RANK_FILES, VALUES_FILE, Part

# The memory of the last finished save. The page faults of new memory take several times as long as the copy.
_spare: list[Tensor] = []


class BackgroundSave:
    """It copies the parts to host memory, and writes the copies. If they would not fit there, it writes at once."""

    def __init__(self, folder: str, parts: Sequence[Part], values: Mapping[str, Any] = {}) -> None:
        """`values` are the entries that are no tensors. Rank 0's are stored."""
        self._folder, self._rank, self._values = Path(folder), dist.get_rank(), plain_json.dumps(dict(values))
        parts = [part for part in parts if part.values.numel() or self._rank == 0]
        self._shapes = {part.key: part.shape for part in parts}
        tensors = {part.name: part.values.detach() for part in parts}
        sizes = [-(-own.nbytes // 64) * 64 for own in tensors.values()]
        if (room := _room(sum(sizes))) is not None:
            tensors = _copied(tensors, room.split(sizes))
        thread = ThreadPoolExecutor(1)
        self._written = thread.submit(self._write, tensors, room)
        thread.shutdown(wait=room is None)

    def finish(self) -> dict[str, str] | str:
        """Wait. Return the checksum of each file that this rank has written, or why it could not."""
        return self._written.result()

    def _write(self, tensors: dict[str, Tensor], room: Tensor | None) -> dict[str, str] | str:
        names = [RANK_FILES.replace("*", str(self._rank)), *[VALUES_FILE] * (self._rank == 0)]
        listing = {name: torch.empty_like(own, device="meta") for name, own in tensors.items()}
        try:
            self._folder.mkdir(exist_ok=True)
            metadata = {"shapes": json.dumps(self._shapes)}
            write_file(self._folder / names[0], listing, map(tensors.pop, listing), metadata)
            if self._rank == 0:
                (self._folder / VALUES_FILE).write_bytes(self._values)
            return checksums.of_files(self._folder, names)
        except OSError as error:
            return first_line(error)
        finally:
            _spare[:] = [] if room is None else [room]


def _room(size: int) -> Tensor | None:
    if _spare and len(_spare[0]) == size:
        return _spare.pop()
    _spare.clear()
    return torch.empty(size, dtype=torch.uint8, device="cpu") if 2 * size < memory.free_host_bytes() else None


def _copied(tensors: Mapping[str, Tensor], places: Sequence[Tensor]) -> dict[str, Tensor]:
    return {
        name: place[: own.nbytes].view(own.dtype).view(own.shape).copy_(own)
        for (name, own), place in zip(tensors.items(), places, strict=False)
    }
