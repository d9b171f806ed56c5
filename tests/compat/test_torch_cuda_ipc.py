"""What `compat/torch_cuda_ipc.py` assumes of torch."""

import inspect

import torch
from torch.multiprocessing.reductions import rebuild_cuda_tensor

from nemo_rl.compat import torch_cuda_ipc


def test_a_handles_device_index_is_where_it_is_replaced():
    assert list(inspect.signature(rebuild_cuda_tensor).parameters)[torch_cuda_ipc.DEVICE_ARGUMENT] == "storage_device"


def test_the_allocators_settings_can_be_changed():
    assert callable(torch._C._accelerator_setAllocatorSettings)
