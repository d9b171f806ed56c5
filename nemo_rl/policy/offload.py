"""Moving a worker's tensors to host memory while the generator has the GPU. `PolicyWorker.offload` uses this.

Whole storages move, and the tensors stay the same Python objects. So the views that FSDP, Megatron's buffers and the
optimizers hold of each other stay valid.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage

from nemo_rl.compat.fsdp import local_tensor


@dataclass
class _HostCopy:
    nbytes: int
    content: Tensor | None  # the storage's bytes, or None if they are all zero


class Offload:
    """Keeps the host copies of the storages that have left `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._host_copies: dict[UntypedStorage, _HostCopy] = {}

    def move(self, away: Iterable[Tensor] = (), zeros: Iterable[Tensor] = (), keep: Iterable[Tensor] = ()) -> None:
        """Move storages in either direction, so that afterwards exactly `away` and `zeros` are off the device.

        Args:
            away: tensors whose values are kept on the host.
            zeros: tensors that are known to be all zero, and so need no copy.
            keep: tensors that stay on the device, even if they share a storage with one of the others.
        """
        zero_storages = self._storages(zeros)
        off_device = (self._storages(away) | zero_storages) - self._storages(keep)
        for storage in off_device - self._host_copies.keys():
            self._to_host(storage, is_zero=storage in zero_storages)
        for storage in self._host_copies.keys() - off_device:
            self._to_device(storage)
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # or torch would keep the memory for itself

    def zero(self, tensors: Iterable[Tensor]) -> None:
        """Set tensors to zero, without bringing back those that are offloaded."""
        for tensor in map(local_tensor, tensors):
            if host_copy := self._host_copies.get(tensor.untyped_storage()):
                host_copy.content = None
            else:
                tensor.zero_()

    def _to_host(self, storage: UntypedStorage, is_zero: bool) -> None:
        content = None
        if not is_zero:
            content = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=self._device.type == "cuda")
            content.untyped_storage().copy_(storage)
        self._host_copies[storage] = _HostCopy(storage.nbytes(), content)
        storage.resize_(0)

    def _to_device(self, storage: UntypedStorage) -> None:
        host_copy = self._host_copies.pop(storage)
        storage.resize_(host_copy.nbytes)
        if host_copy.content is None:
            torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage).zero_()
        else:
            storage.copy_(host_copy.content.untyped_storage())

    def _storages(self, tensors: Iterable[Tensor]) -> set[UntypedStorage]:
        """The storages of these tensors that belong on the device and can be freed."""
        storages = {tensor.untyped_storage() for tensor in map(local_tensor, tensors) if tensor.device == self._device}
        return {storage for storage in storages if storage.resizable()}
