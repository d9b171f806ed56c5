"""Running operations on the simulated GPU, with torch 2.14's fake tensors.

A tensor on "cuda" is fake: it has a shape, a dtype and a device, but no values. Tensors on the host stay real, because
packing reads them. The exception is uninitialised host tensors, which are buffers for weights, and are fake too.
"""

from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_rl.compat.simulated_gpu.meter import Meter

aten = torch.ops.aten
_UNINITIALISED = (aten.empty.memory_format, aten.empty_like.default, aten.empty_strided.default)
_INDEXING = (aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)
# The fake `addmm` of torch 2.11 mistakes the argument `out_dtype`, which the fused head passes, for `beta`.
_HAS_FAKE_ADDMM_WITH_DTYPE = torch.__version__ >= "2.14"

type _ResultBuilder = Callable[[Any], Any]  # from an operation's first argument to the operation's result


class FakeCudaMode(TorchDispatchMode):
    """Runs each operation that involves the GPU on fake tensors, and reports it to the meter."""

    def __init__(self, meter: Meter, gpu_memory: int) -> None:
        super().__init__()
        self._meter = meter
        self._gpu_memory = gpu_memory
        self._run_fake = _CachedFakeOperations()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default and FakeTensor in types:
            return torch.device("meta") if args[0].fake_mode.in_kernel_invocation else args[0].fake_device
        if any(tensor_type not in (FakeTensor, Tensor, torch.nn.Parameter) for tensor_type in types):
            return NotImplemented  # an operation on a DTensor comes back here as operations on its local shard
        kwargs = kwargs or {}
        # DTensor works out shapes by trying operations under another fake mode. No GPU would run those.
        is_shape_trial = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
        if is_shape_trial or not (FakeTensor in types or _creates_fake_tensor(func, args, kwargs)):
            return func(*args, **kwargs)

        if cause := _cause_of_wait(func, args, kwargs):
            self._meter.counts.waits[cause] += 1
        if func is aten._local_scalar_dense.default:
            return self._made_up_scalar(args[0])
        if func.namespace == "torch_attn" and not all(arg.is_cuda for arg in args if isinstance(arg, Tensor)):
            raise RuntimeError(f"{func} is given a tensor on the host")
        if func.namespace == "c10d" and "coalesced" in func.__name__:  # these collectives have no fake implementation
            result = cast(Any, torch._C._distributed_c10d).FakeWork().boxed()
        elif func is aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            result = self._grouped_mm_through_bfloat16(args, kwargs)
        elif func is aten.addmm.dtype_out and not _HAS_FAKE_ADDMM_WITH_DTYPE:
            result = kwargs["out"]
        else:
            result = self._run_fake(func, args, kwargs)
        self._meter.count_operation(func, args, kwargs, result)
        return result

    def _made_up_scalar(self, tensor: Tensor) -> bool | float | int:
        """The answer to `tensor.item()`, chosen to keep a worker on its usual path."""
        if tensor.dtype == torch.bool:
            return True  # every check passes
        if tensor.is_floating_point():
            return 2.0  # as a gradient's norm, it is large enough to be clipped
        return self._gpu_memory  # the only integer that a worker reads is an amount of GPU memory

    def _grouped_mm_through_bfloat16(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        """Run `_grouped_mm` in bfloat16, and cast the result back.

        The fake implementation refuses any other dtype, although the real one takes them.
        """
        left, right = (self._run_fake(aten._to_copy.default, (arg,), {"dtype": torch.bfloat16}) for arg in args[:2])
        product = self._run_fake(aten._grouped_mm.default, (left, right, *args[2:]), kwargs)
        return self._run_fake(aten._to_copy.default, (product,), {"dtype": args[0].dtype})


class _CachedFakeOperations:
    """Runs operations on fake tensors, and rebuilds the result from a cache if the arguments' shapes have been seen.

    Each layer of a model repeats the operations of the one before. torch's fake mode has such a cache too, but looking
    up an entry there would take most of a simulation's time.
    """

    def __init__(self) -> None:
        self._fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
        self._builders: dict[Hashable, _ResultBuilder] = {}

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_cacheable = func.namespace == "aten" and torch.Tag.inplace_view not in func.tags and "out" not in kwargs
        key = (func, _cache_key(args), _cache_key([*kwargs.items()])) if is_cacheable else None
        if builder := self._builders.get(key):
            return builder(args[0])
        with self._fake_mode:
            result = func(*args, **kwargs)
        # An operation that changes its arguments is cached only if it returns nothing, or returns its first argument.
        if (
            is_cacheable
            and args
            and (func.is_view or result is None or result is args[0] or not func._schema.is_mutable)
        ):
            self._builders[key] = self._builder_for(result, args[0])
        return result

    def _builder_for(self, result: Any, first_argument: Any) -> _ResultBuilder:
        """Return a function that builds a result like `result` from the first argument of a later call.

        The function must not refer to `result`, or the result's memory would never count as freed.
        """
        if result is first_argument:
            return lambda argument: argument
        if isinstance(result, list | tuple):
            sequence_type = type(result)
            builders = [self._builder_for(element, first_argument) for element in result]
            return lambda argument: sequence_type(builder(argument) for builder in builders)
        if isinstance(result, Tensor):
            return self._tensor_builder_for(result, first_argument)
        return lambda _: result

    def _tensor_builder_for(self, result: Tensor, first_argument: Any) -> _ResultBuilder:
        is_view = isinstance(first_argument, Tensor) and result.untyped_storage() is first_argument.untyped_storage()
        storage_size = result.untyped_storage().nbytes()
        layout = (result.storage_offset(), result.shape, result.stride())
        dtype = result.dtype
        device = result.device

        def build(argument: Any) -> Tensor:
            storage = argument.untyped_storage() if is_view else torch.UntypedStorage(storage_size, device="meta")
            meta_tensor = torch.empty(0, dtype=dtype, device="meta").set_(storage, *layout)
            return FakeTensor(self._fake_mode, meta_tensor, device)

        return build


def _cache_key(value: Any) -> tuple[Any, ...]:
    """Everything about an argument that can affect the shape, strides, dtype or device of a result."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, getattr(value, "fake_device", None)
    if isinstance(value, list | tuple):
        return tuple(map(_cache_key, value))
    return type(value), value


def _creates_fake_tensor(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """For an operation without fake arguments: whether its result is on the GPU, or is a host buffer for weights."""
    template = args[0] if args and isinstance(args[0], Tensor) else None
    device = kwargs.get("device") or (torch.device("cpu") if template is None else template.device)
    if device.type != "cpu" or func not in _UNINITIALISED:
        return device.type == "cuda"
    dtype = kwargs.get("dtype") or (torch.float32 if template is None else template.dtype)
    return dtype.is_floating_point or bool(kwargs.get("pin_memory"))


def _cause_of_wait(func: Any, args: Any, kwargs: dict[str, Any]) -> str | None:
    """Why the host would have to wait for the GPU in this operation, or None if it would not."""
    if func is aten._local_scalar_dense.default:
        return "item" if args[0].is_cuda else None
    if func is aten._grouped_mm.default:  # only bfloat16 has a grouped kernel; otherwise the host reads the offsets
        return "offsets" if args[0].dtype != torch.bfloat16 else None
    if func in _INDEXING:
        has_host_index = any(index is not None and not index.is_cuda for index in args[1])
        return "index" if args[0].is_cuda and has_host_index else None
    if func is aten._to_copy.default:
        source = args[0].device
        target = kwargs.get("device", source)
        is_blocking = not kwargs.get("non_blocking")
    elif func is aten.copy_.default and isinstance(args[1], Tensor):
        source = args[1].device
        target = args[0].device
        is_blocking = not any(args[2:])
    else:
        return None
    return f"copy to {target.type}" if is_blocking and source.type != target.type else None
