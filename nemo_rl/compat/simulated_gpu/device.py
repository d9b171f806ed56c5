"""Making this process behave as if it had a GPU, by permanently patching torch 2.14 and Triton 3.8."""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.distributed.tensor import _sharding_prop
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.runtime.jit import JITFunction

from nemo_rl.compat.simulated_gpu import patch
from nemo_rl.compat.simulated_gpu.fake_tensors import FakeCudaMode
from nemo_rl.compat.simulated_gpu.meter import Meter
from nemo_rl.compat.triton_autotuner import disable_autotuning

# Taken at import, so that a second simulation in the same process does not wrap the patches of the first.
_real_resize = torch.UntypedStorage.resize_
_real_swap_tensors = torch.utils.swap_tensors
_real_new_group = dist.new_group


class GpuModel(Protocol):
    """The properties that the simulated GPU reports."""

    @property
    def name(self) -> str: ...

    @property
    def memory(self) -> int: ...  # in bytes

    @property
    def capability(self) -> tuple[int, int]: ...


@contextmanager
def simulated_gpu(gpu: GpuModel, rank: int = 0, ranks: int = 1) -> Iterator[Meter]:
    """Within the block, this process has one GPU, and is rank `rank` of `ranks`. Collectives send nothing.

    Yields the meter that counts what the block asks of the GPU. Most patches outlast the block.
    """
    meter = Meter()
    _bypass_driver()
    _patch_cuda_module(gpu, meter)
    _patch_tensors_and_groups(meter)
    _patch_triton_launches(meter)
    disable_autotuning()
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        with torch.autograd.set_multithreading_enabled(False), FakeCudaMode(meter, gpu.memory):
            yield meter
    finally:
        dist.destroy_process_group()
        library._destroy()


def skip_strided_shard_search() -> None:
    """Keep DTensor from looking for strided shards, which takes time quadratic in the number of parameters.

    Call this only if there is neither tensor nor expert parallelism, because no shard is strided then. A version of
    torch without the search needs no patch.
    """
    vars(_sharding_prop)["_propagate_use_strided_shard_flag"] = _returning(None)


@cache
def _bypass_driver() -> None:
    """Keep torch's C++ code from calling the CUDA driver."""
    torch._C._ensureCUDADeviceGuardSet()  # installs a device guard that does nothing
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") reaches our dispatch mode
    patch(fake_tensor, "init_gpu_context", _returning(None))
    patch(fake_tensor.FakeTensorMode, "avoid_device_init", True)
    _disable_cuda_context_hooks()


def _disable_cuda_context_hooks() -> None:
    """Keep backward from asking torch's C++ `CUDAHooks` object for a CUDA context. torch has no switch for this.

    The object gets a copy of its virtual table, in which `hasPrimaryContext` and `init` both point to `isAvailable`,
    which returns false. The positions of the three functions follow from ATen/detail/AcceleratorHooksInterface.h.
    """
    is_available, has_primary_context, init = 3, 4, 5
    header = 2  # entries of type information, which precede the functions
    length = 128  # more entries than the table has
    pointer_size = ctypes.sizeof(ctypes.c_void_p)

    libtorch = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    get_cuda_hooks = libtorch._ZN2at6detail12getCUDAHooksEv  # at::detail::getCUDAHooks()
    get_cuda_hooks.restype = ctypes.c_void_p
    table_pointer = ctypes.c_void_p.from_address(get_cuda_hooks())  # the first field of the object
    assert table_pointer.value
    original = ctypes.string_at(table_pointer.value - header * pointer_size, length * pointer_size)
    table = (ctypes.c_void_p * length).from_buffer_copy(original)
    table[header + has_primary_context] = table[header + is_available]
    table[header + init] = table[header + is_available]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # the copy must outlive the interpreter
    table_pointer.value = ctypes.addressof(table) + header * pointer_size


def _patch_cuda_module(gpu: GpuModel, meter: Meter) -> None:
    """Replace the functions of `torch.cuda` by ones that describe the simulated GPU."""
    memory = meter.device

    def synchronize(*_: Any) -> None:
        meter.counts.waits["synchronize"] += 1

    def reset_peak(*_: Any) -> None:
        memory.peak = memory.live

    class StreamOrEvent:
        __init__ = record = wait = wait_event = wait_stream = _returning(None)

        def synchronize(self) -> None:
            synchronize()

        def record_event(self, *_: Any) -> "StreamOrEvent":
            return self

        def query(self) -> bool:
            return True

    major, minor = gpu.capability
    properties = SimpleNamespace(name=gpu.name, major=major, minor=minor, multi_processor_count=132)
    replacements = {
        "is_available": _returning(True),
        "is_initialized": _returning(True),
        "is_bf16_supported": _returning(True),
        "_lazy_init": _returning(None),
        "device_count": _returning(1),
        "current_device": _returning(0),
        "set_device": _returning(None),
        "device": _returning(nullcontext()),
        "get_device_capability": _returning(gpu.capability),
        "get_device_properties": _returning(properties),
        # Streams
        "Stream": StreamOrEvent,
        "Event": StreamOrEvent,
        "stream": _returning(nullcontext()),
        "current_stream": _returning(StreamOrEvent()),
        "is_current_stream_capturing": _returning(False),
        "synchronize": synchronize,
        # Random numbers
        "default_generators": (SimpleNamespace(set_state=_returning(None)),),
        "get_rng_state": _returning(torch.zeros(16, dtype=torch.uint8)),
        "set_rng_state": _returning(None),
        "manual_seed": _returning(None),
        # Memory
        "empty_cache": _returning(None),
        "mem_get_info": lambda *_: (gpu.memory - memory.live, gpu.memory),
        "memory_allocated": lambda *_: memory.live,
        "max_memory_allocated": lambda *_: memory.peak,
        "reset_peak_memory_stats": reset_peak,
    }
    for name, replacement in replacements.items():
        patch(torch.cuda, name, replacement)
    patch(torch.cuda.random, "get_rng_state", torch.cuda.get_rng_state)


def _patch_tensors_and_groups(meter: Meter) -> None:
    """Replace the functions that would touch a device without passing through the dispatch mode."""

    def resize_and_track(storage: torch.UntypedStorage, size: int) -> Any:
        """Resize a storage and tell the meter. FSDP and offloading free memory by resizing a storage to 0."""
        _real_resize(storage, size)
        meter.device.track_resize(storage)
        meter.host.track_resize(storage)
        return storage

    def new_fake_group(*args: Any, backend: str | None = None, **kwargs: Any) -> Any:
        """Make a fake process group whatever `backend` is. A gloo group would wait for ranks that do not exist."""
        return _real_new_group(*args, **kwargs)

    patch(torch.UntypedStorage, "resize_", resize_and_track)
    patch(torch.UntypedStorage, "copy_", lambda storage, *_: storage)
    patch(Tensor, "pin_memory", lambda tensor: tensor)
    patch(torch.utils, "swap_tensors", _swap_tensors)
    patch(dist, "new_group", new_fake_group)


def _patch_triton_launches(meter: Meter) -> None:
    """Make each Triton launch only check its tensors' devices and report to the meter. Nothing is compiled or run."""

    def count_launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        arguments = dict(zip(kernel.arg_names, args, strict=False), **kwargs)
        for name, value in arguments.items():
            if isinstance(value, Tensor) and not value.is_cuda:
                raise RuntimeError(f"{kernel.__name__} is given {name} on the host")
        meter.count_kernel(kernel.__name__, arguments)

    patch(JITFunction, "run", count_launch)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Stands in for `scaled_dot_product_attention`, which would ask the driver which of its kernels to use.

    The CPU's flash kernel is a fair model: like every GPU kernel but torch's last resort, it stores no scores.
    """
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    flash_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, _ = flash_attention(query, key, value, 0.0, is_causal, attn_mask=mask)
    return output


def _swap_tensors(first: Tensor, second: Tensor) -> None:
    """`torch.utils.swap_tensors`, extended to fake tensors.

    `Module.to` moves a fake parameter by a swap, which torch refuses because the fake mode has a weak reference to it.
    """
    if not isinstance(first, fake_tensor.FakeTensor):
        _real_swap_tensors(first, second)
        return
    first_attributes = vars(first)
    first.__dict__ = first_attributes | vars(second)
    second.__dict__ = first_attributes
    torch._C._swap_tensor_impl(first, second)


def _returning(value: Any) -> Callable[..., Any]:
    """Make a function that ignores its arguments and returns `value`.

    Each call makes a new function, because torch._dynamo refuses to find one function under two of torch's names.
    """
    return lambda *_, **__: value
