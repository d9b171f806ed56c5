"""Counting what operations ask of the simulated GPU: FLOPs, bytes moved, memory, collectives and waits.

The rules: an operation reads each input once and writes each output once. Views are free, a broadcast input counts at
its stored size, and a lookup reads only the rows that it finds. Matrix products and attention count as FLOPs, and not
as bytes. The rules rely on the names and private schemas of torch 2.14's operators.
"""

import weakref
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils._pytree import tree_leaves

# For each matrix product, the position of the left factor among its arguments. The right factor follows it.
_MATRIX_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
# These operators move no bytes.
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "record_stream"}
# These operators do not read their first argument.
_OVERWRITING = {"copy_", "_foreach_copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones"}
# These operators read as much of their first argument as they return.
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
# For each Triton kernel, by a part of its name: the arguments that it only writes, and those that it reads and writes.
# It only reads its other arguments. A new kernel needs a line here.
_KERNEL_OUTPUTS = {
    "rms_norm_forward": ("Y_ptr RSTD_ptr", ""),
    "rms_norm_backward": ("dX_ptr dW_ptr", ""),
    "rope_strided": ("q_out_ptr k_out_ptr", ""),
    "swiglu_forward": ("c_ptr", ""),
    "swiglu_backward": ("", "a_ptr b_ptr"),
    "gate_up_forward": ("c_ptr", ""),
    "gate_up_backward": ("dy_ptr", ""),
    "geglu_tanh_forward": ("c", ""),
    "geglu_tanh_backward": ("", "a b"),
    "log_softmax_forward": ("totals entropies", ""),
    "log_softmax_backward": ("", "logits"),
    # The kernels of flash-linear-attention. Their matrix products are not counted as FLOPs.
    "causal_conv1d_fwd": ("y", ""),
    "causal_conv1d_bwd": ("dx dw db", ""),
    "compute_dh0": ("dh0", ""),
    "l2norm_fwd": ("y rstd", ""),
    "l2norm_bwd": ("dx", ""),
    "cumsum_scalar": ("o", ""),
    "intra_sub_chunk": ("A Ai", ""),
    "inter_solve": ("w u", "A"),
    "fwd_kernel_h": ("h ht v_new", ""),
    "fwd_kernel_o": ("o", ""),
    "fwd_kernel_wy": ("w u", ""),
    "bwd_kernel_dv": ("dv", ""),
    "bwd_kernel_dh": ("dh dh0 dv2", ""),
    "bwd_kernel_dqkwg": ("dq dk dg", ""),
    "bwd_kernel_wy_dqkg": ("dq dk dv2 db dg", ""),
    "hgrn_fwd": ("o ht", ""),
    "hgrn_bwd": ("dx dg dh0", ""),
}


@dataclass
class Counts:
    """What a stretch of work has asked of the GPU."""

    flops: int = 0
    moved: Counter[str] = field(default_factory=Counter)  # bytes read and written, by operation or kernel
    collectives: Counter[str] = field(default_factory=Counter)  # calls, by collective
    waits: Counter[str] = field(default_factory=Counter)  # times that the host waited for the GPU, by cause
    peak: int = 0  # the most bytes of GPU tensors that were live at once


class Memory:
    """The bytes of the live storages on one device, now and at their peak."""

    def __init__(self) -> None:
        self.live = 0
        self.peak = 0
        self._sizes: dict[int, int] = {}  # by the id of the storage

    def track(self, storage: UntypedStorage) -> None:
        """Count a storage at its present size, until it is garbage collected."""
        key = id(storage)
        if key not in self._sizes:
            weakref.finalize(storage, self._untrack, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key] = storage.nbytes()
        self.peak = max(self.peak, self.live)

    def track_resize(self, storage: UntypedStorage) -> None:
        """Update the size of a storage, if it is on this device."""
        if id(storage) in self._sizes:
            self.track(storage)

    def _untrack(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


class Meter:
    """Gets every operation and Triton launch of a simulation, and keeps the counts."""

    def __init__(self) -> None:
        self.device = Memory()
        self.host = Memory()
        self.counts = Counts()

    def take(self) -> Counts:
        """Return the counts since the last call, and start again from zero."""
        counts = self.counts
        counts.peak = self.device.peak
        self.counts = Counts()
        self.device.peak = self.device.live
        return counts

    def count_operation(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> None:
        """Count one call of the torch operator `func`."""
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return
        for tensor in _tensors_in(result):
            memory = self.device if tensor.is_cuda else self.host
            memory.track(tensor.untyped_storage())
        name = func.overloadpacket.__name__
        parameter_names = (parameter.name for parameter in func._schema.arguments)
        arguments = dict(zip(parameter_names, args, strict=False), **kwargs)
        if name in _MATRIX_PRODUCTS:
            left = args[_MATRIX_PRODUCTS[name]]
            right = args[_MATRIX_PRODUCTS[name] + 1]
            self.counts.flops += 2 * left.numel() * right.shape[-1]
        elif "query" in arguments and "key" in arguments:
            self.counts.flops += _attention_flops(name, arguments)
        elif "c10d" in func.namespace:
            if name not in ("wait_tensor", "_wrap_tensor_autograd"):
                self.counts.collectives[name.strip("_")] += 1
        elif name not in _FREE:
            self.counts.moved[name] += _bytes_moved(func, name, arguments, result)

    def count_kernel(self, name: str, arguments: Mapping[str, Any]) -> None:
        """Count one launch of a Triton kernel."""
        self.counts.moved[name] += sum(kernel_traffic(name, arguments))


def kernel_traffic(name: str, arguments: Mapping[str, Any]) -> tuple[int, int]:
    """Return the bytes that a launch of a Triton kernel reads, and the bytes that it writes.

    Raises:
        NotImplementedError: The kernel is not in the table at the top of this file.
    """
    outputs = next((outputs for name_part, outputs in _KERNEL_OUTPUTS.items() if name_part in name), None)
    if outputs is None:
        raise NotImplementedError(f"what the kernel {name} reads and writes is not known")
    only_written, read_and_written = map(str.split, outputs)
    sizes = {key: _stored_bytes(value) for key, value in arguments.items() if isinstance(value, Tensor)}
    read = sum(size for key, size in sizes.items() if key not in only_written)
    written = sum(sizes.get(key, 0) for key in (*only_written, *read_and_written))
    return read, written


def _attention_flops(name: str, arguments: Mapping[str, Any]) -> int:
    """The FLOPs of one attention operator. Every sequence is taken to be as long as the longest."""
    if "max_k" in arguments:  # packed causal attention, perhaps with a sliding window
        keys = arguments["max_k"]
        window = (arguments.get("window_size") or [-1])[0] + 1
        has_window = 0 < window < keys
        keys_per_query = window - window * (window - 1) / (2 * keys) if has_window else (keys + 1) / 2
    else:
        keys = arguments["key"].shape[-2]
        keys_per_query = (keys + 1) / 2 if arguments.get("is_causal") else keys
    matrix_products = 5 if "backward" in name else 2
    return int(2 * matrix_products * arguments["query"].numel() * keys_per_query)


def _bytes_moved(func: Any, name: str, arguments: dict[str, Any], result: Any) -> int:
    if name == "index_put":  # the backward of indexing, which works in place unless a dispatch mode is on
        return _gpu_bytes(arguments["indices"]) + 3 * _gpu_bytes(arguments["values"])
    if name == "all_gather_copy_in":  # FSDP passes the whole buffer, but this fills only one rank's part of it
        return 2 * _gpu_bytes(arguments["all_gather_inputs"])
    parameters = func._schema.arguments
    mutated = [
        parameter.name
        for parameter in parameters
        if parameter.alias_info and parameter.alias_info.is_write and parameter.name in arguments
    ]
    if name.startswith("_fused_adam") and arguments.get("grad_scale") is None:
        mutated.remove("grads")  # it writes the gradients only to unscale them
    unread = {"out", parameters[0].name} if name in _OVERWRITING | _LOOKUPS else {"out"}
    read = _gpu_bytes([value for key, value in arguments.items() if key not in unread])
    written = _gpu_bytes([arguments[key] for key in mutated] or result)
    if name in _LOOKUPS:
        read += written
    return read + written


def _tensors_in(values: Any) -> list[Tensor]:
    if isinstance(values, Tensor):
        return [values]
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _gpu_bytes(values: Any) -> int:
    return sum(_stored_bytes(tensor) for tensor in _tensors_in(values) if tensor.is_cuda)


def _stored_bytes(tensor: Tensor) -> int:
    """The bytes of a tensor's elements. A broadcast dimension, whose stride is 0, does not count."""
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.element_size() * prod(size for size, stride in dimensions if stride != 0 or size == 0)
