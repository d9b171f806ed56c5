"""Making this process believe in a GPU. It changes torch for good, and needs its CUDA build on Linux.

Tensors on "cuda" are torch's fake tensors, which have a shape, a dtype and a device, but no values. Those on the
host stay real, as packing reads them; only uninitialised ones, which hold weights, are fake too. The workarounds
here are for torch 2.14.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch._subclasses import fake_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from triton.runtime.jit import JITFunction

from nemo_rl.cli.estimate.gpus import Gpu
from nemo_rl.cli.estimate.meter import Meter
from nemo_rl.cli.estimate.replay import Replay
from nemo_rl.cli.estimate.tuning import take_first_settings

_aten = torch.ops.aten
_resize, _swap_real, _new_group = torch.UntypedStorage.resize_, torch.utils.swap_tensors, dist.new_group
_UNINITIALISED = (_aten.empty.memory_format, _aten.empty_like.default, _aten.empty_strided.default)
_INDEXING = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default, _aten._index_put_impl_.default)


@contextmanager
def simulated_gpu(gpu: Gpu, rank: int = 0, ranks: int = 1) -> Iterator[Meter]:
    """Inside, this process is one of `ranks`, whose collectives send nothing."""
    meter = Meter()
    _do_without_driver()
    _answer_queries(gpu, meter)
    take_first_settings()
    library = torch.library.Library("aten", "IMPL")
    library.impl("scaled_dot_product_attention", _attention, "AutogradCUDA")
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        with torch.autograd.set_multithreading_enabled(False), _Faking(gpu, meter):
            yield meter
    finally:
        dist.destroy_process_group()
        library._destroy()


class _Faking(TorchDispatchMode):
    def __init__(self, gpu: Gpu, meter: Meter) -> None:
        super().__init__()
        self._gpu, self._meter = gpu, meter
        self._replay = Replay()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and fake_tensor.FakeTensor in types:
            return torch.device("meta") if args[0].fake_mode.in_kernel_invocation else args[0].fake_device
        if any(kind not in (fake_tensor.FakeTensor, Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # a DTensor's operation comes back as operations on its shard
        kwargs = kwargs or {}
        # DTensor learns shapes by trying operations under a fake mode of its own. No GPU would run those.
        is_trial = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_trial or not (fake_tensor.FakeTensor in types or _makes_fake(func, args, kwargs)):
            return func(*args, **kwargs)
        if cause := _wait(func, args, kwargs):
            self._meter.counts.waits[cause] += 1
        if func is _aten._local_scalar_dense.default:
            # A check holds, a gradient's norm is large enough to be clipped, and the one integer is a GPU's memory.
            return True if args[0].dtype == torch.bool else 2.0 if args[0].is_floating_point() else self._gpu.memory
        if func.namespace == "torch_attn" and not all(own.is_cuda for own in args if isinstance(own, Tensor)):
            raise RuntimeError(f"{func} is given a tensor on the host")
        if func.namespace == "c10d" and "coalesced" in func.__name__:  # which have no fake form
            result = cast(Any, torch._C._distributed_c10d).FakeWork().boxed()
        elif func is _aten._grouped_mm.default and args[0].dtype != torch.bfloat16:  # whose fake form refuses that
            halves = [self._replay(_aten._to_copy.default, (own,), {"dtype": torch.bfloat16}) for own in args[:2]]
            result = self._replay(func, (*halves, *args[2:]), kwargs)
            result = self._replay(_aten._to_copy.default, (result,), {"dtype": args[0].dtype})
        else:
            result = self._replay(func, args, kwargs)
        self._meter.operation(func, args, kwargs, result)
        return result


def _makes_fake(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    like = args[0] if args and isinstance(args[0], Tensor) else None
    device = kwargs.get("device") or (torch.device("cpu") if like is None else like.device)
    if device.type != "cpu" or func not in _UNINITIALISED:
        return device.type == "cuda"
    dtype = kwargs.get("dtype") or (torch.float32 if like is None else like.dtype)
    return dtype.is_floating_point or bool(kwargs.get("pin_memory"))


def _wait(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why the host would wait for the device here, if it would."""
    if func is _aten._local_scalar_dense.default:
        return "item" if args[0].is_cuda else None
    if func is _aten._grouped_mm.default:  # only bfloat16 has a grouped kernel; otherwise torch reads the offsets
        return "offsets" if args[0].dtype != torch.bfloat16 else None
    if func in _INDEXING:
        return "index" if args[0].is_cuda and any(own is not None and not own.is_cuda for own in args[1]) else None
    if func is _aten._to_copy.default:
        source, target, blocks = args[0].device, kwargs.get("device", args[0].device), not kwargs.get("non_blocking")
    elif func is _aten.copy_.default and isinstance(args[1], Tensor):
        source, target, blocks = args[1].device, args[0].device, not any(args[2:])
    else:
        return None
    return f"copy to {target.type}" if blocks and source.type != target.type else None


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
    """torch would ask the driver which of its kernels to use. All but the last resort keep no scores."""
    mask = None if attn_mask is None else attn_mask.to(query.dtype)
    return _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, is_causal, attn_mask=mask)[0]


def _answer_queries(gpu: Gpu, meter: Meter) -> None:
    def wait(*_: Any) -> None:
        meter.counts.waits["synchronize"] += 1

    def nothing(*_: Any, **__: Any) -> None:
        pass

    class Stream:
        """It is also an event."""

        __init__ = record = wait = wait_event = wait_stream = nothing
        synchronize = staticmethod(wait)

        def record_event(self, *_: Any) -> "Stream":
            return self

        def query(self) -> bool:
            return True

    major, minor = gpu.capability
    properties = SimpleNamespace(name=gpu.name, major=major, minor=minor, multi_processor_count=132)
    constants = {
        **dict.fromkeys(("is_available", "is_initialized", "is_bf16_supported"), True),
        **dict.fromkeys(("_lazy_init", "set_device", "set_rng_state", "manual_seed", "empty_cache")),
        **dict.fromkeys(("stream", "device"), nullcontext()),
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "current_stream": Stream(),
        "get_device_capability": gpu.capability,
        "get_device_properties": properties,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
    }
    memory = meter.device
    vars(torch.cuda).update(
        {name: _returning(value) for name, value in constants.items()},
        default_generators=(SimpleNamespace(set_state=nothing),),
        Stream=Stream,
        Event=Stream,
        synchronize=wait,
        mem_get_info=lambda *_: (gpu.memory - memory.live, gpu.memory),
        memory_allocated=lambda *_: memory.live,
        max_memory_allocated=lambda *_: memory.peak,
        reset_peak_memory_stats=lambda *_: setattr(memory, "peak", memory.live),
    )

    def resize_and_note(storage: torch.UntypedStorage, size: int) -> Any:  # FSDP and offloading free memory so
        _resize(storage, size)
        for own in (meter.device, meter.host):
            own.note(storage, only_if_known=True)
        return storage

    def launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        given = dict(zip(kernel.arg_names, args, strict=False), **kwargs)
        if left := [name for name, own in given.items() if isinstance(own, Tensor) and not own.is_cuda]:
            raise RuntimeError(f"{kernel.__name__} is given {left[0]} on the host")
        meter.kernel(kernel.__name__, given)

    for owner, name, value in (
        (torch.UntypedStorage, "resize_", resize_and_note),
        (torch.UntypedStorage, "copy_", lambda storage, *_: storage),
        (Tensor, "pin_memory", lambda tensor: tensor),
        (torch.utils, "swap_tensors", _swap),
        (dist, "new_group", lambda *args, backend=None, **kwargs: _new_group(*args, **kwargs)),  # never one of gloo
        (torch.cuda.random, "get_rng_state", torch.cuda.get_rng_state),
        (JITFunction, "run", launch),
    ):
        setattr(owner, name, value)


def _swap(first: Tensor, second: Tensor) -> None:
    """How a module moves a fake parameter. torch's own refuses, because the fake mode has a weak reference to it."""
    if not isinstance(first, fake_tensor.FakeTensor):
        return _swap_real(first, second)
    first.__dict__, second.__dict__ = vars(first) | vars(second), vars(first)
    torch._C._swap_tensor_impl(first, second)


def _returning(value: Any) -> Callable[..., Any]:
    return lambda *_, **__: value


@cache
def _do_without_driver() -> None:
    """Keep torch's C++ from calling the driver.

    It has a switch for the device guard. Backward also asks the CUDA hooks for a context, and that has no switch. So
    the hooks get a virtual table in which `hasPrimaryContext` and `init` are `isAvailable`, which says no. The order
    of the three is that of ATen/detail/AcceleratorHooksInterface.h.
    """
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so that torch.tensor(..., device="cuda") is dispatched
    vars(fake_tensor)["init_gpu_context"] = _returning(None)
    setattr(fake_tensor.FakeTensorMode, "avoid_device_init", True)  # noqa: B010

    hooks = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))._ZN2at6detail12getCUDAHooksEv
    hooks.restype, word = ctypes.c_void_p, ctypes.sizeof(ctypes.c_void_p)
    pointer = ctypes.c_void_p.from_address(hooks())
    assert pointer.value
    first, length = 2, 128  # type information precedes the functions, of which there are fewer than this
    table = (ctypes.c_void_p * length).from_buffer_copy(ctypes.string_at(pointer.value - first * word, length * word))
    table[first + 4] = table[first + 5] = table[first + 3]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(table))  # it must outlive the interpreter
    pointer.value = ctypes.addressof(table) + first * word
