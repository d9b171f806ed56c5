"""Moving a worker's tensors to host memory while the generator has the GPU.

Whole storages move, and the tensors stay the same objects. So the views that FSDP, Megatron's buffers and the
optimizers hold of each other stay valid.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer


class Offload:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._away: dict[UntypedStorage, tuple[int, Tensor | None]] = {}  # its size, and its bytes unless all zero

    def move(self, away: Iterable[Tensor] = (), zeros: Iterable[Tensor] = (), keep: Iterable[Tensor] = ()) -> None:
        """Afterwards exactly `away` and `zeros` are off the device, except where they share memory with `keep`."""
        on_gpu, kept, empty = self._device.type == "cuda", self._storages(keep), self._storages(zeros)
        leaving = (self._storages(away) | empty) - kept
        for storage in leaving - self._away.keys():
            size, copy = storage.nbytes(), None
            if storage not in empty:
                copy = torch.empty(size, dtype=torch.uint8, pin_memory=on_gpu)
                copy.untyped_storage().copy_(storage)
            self._away[storage] = size, copy
            storage.resize_(0)
        for storage in self._away.keys() - leaving:
            size, copy = self._away.pop(storage)
            storage.resize_(size)
            if copy is None:
                torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage).zero_()
            else:
                storage.copy_(copy.untyped_storage())
        if on_gpu:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # or torch would keep the memory for itself

    def _storages(self, tensors: Iterable[Tensor]) -> set[UntypedStorage]:
        # `to_local` would make a view, which a storage without memory refuses.
        local = (tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors)
        return {t.untyped_storage() for t in local if t.device == self._device and t.untyped_storage().resizable()}


def optimizer_tensors(optimizer: Optimizer) -> Iterator[Tensor]:
    values: Iterator[Any] = (value for state in optimizer.state.values() for value in state.values())
    yield from filter(torch.is_tensor, values)
    yield from (parameter for group in optimizer.param_groups for parameter in group["params"])
