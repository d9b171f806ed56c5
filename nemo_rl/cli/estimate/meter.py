"""Counting what operations ask of a GPU: FLOPs, bytes moved, memory, collectives and waits.

An operation reads each input once and writes each output once. Views are free, a broadcast input counts at its
stored size, and a lookup reads what it finds. Matrix products and attention count as FLOPs, and not as bytes.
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

# The argument that is the left factor.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "record_stream"}
_OVERWRITING = {"copy_", "_foreach_copy_", "fill_", "zero_", "zeros_like", "ones_like", "new_zeros", "new_ones"}
_LOOKUPS = {"embedding", "index", "index_select", "gather"}
# For each Triton kernel, by a part of its name: the tensors that it only writes, and those that it reads and writes.
_KERNELS = {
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
    # flash-linear-attention's. Their products are not counted as FLOPs.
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
    flops: int = 0
    moved: Counter[str] = field(default_factory=Counter)  # bytes, by operation
    collectives: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)  # of the host for the device, by cause
    peak: int = 0  # bytes of live tensors


class Memory:
    """The live storages of one device."""

    def __init__(self) -> None:
        self.live = self.peak = 0
        self._sizes: dict[int, int] = {}

    def note(self, storage: UntypedStorage, only_if_known: bool = False) -> None:
        if (key := id(storage)) not in self._sizes:
            if only_if_known:
                return
            weakref.finalize(storage, self._forget, key)
        self.live += storage.nbytes() - self._sizes.get(key, 0)
        self._sizes[key], self.peak = storage.nbytes(), max(self.peak, self.live)

    def _forget(self, key: int) -> None:
        self.live -= self._sizes.pop(key)


class Meter:
    def __init__(self) -> None:
        self.device, self.host, self.counts = Memory(), Memory(), Counts()

    def take(self) -> Counts:
        """The counts since the last call."""
        counts, self.counts = self.counts, Counts()
        counts.peak, self.device.peak = self.device.peak, self.device.live
        return counts

    def operation(self, func: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], result: Any) -> None:
        if func.is_view or torch.Tag.inplace_view in func.tags:
            return
        for tensor in _tensors(result):
            (self.device if tensor.is_cuda else self.host).note(tensor.untyped_storage())
        name = func.overloadpacket.__name__
        given = dict(zip((argument.name for argument in func._schema.arguments), args, strict=False), **kwargs)
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            self.counts.flops += 2 * left.numel() * right.shape[-1]
        elif "query" in given and "key" in given:
            self.counts.flops += _attention_flops(name, given)
        elif "c10d" in func.namespace:
            if name not in ("wait_tensor", "_wrap_tensor_autograd"):
                self.counts.collectives[name.strip("_")] += 1
        elif name not in _FREE:
            self.counts.moved[name] += _moved(func, name, given, result)

    def kernel(self, name: str, given: Mapping[str, Any]) -> None:
        self.counts.moved[name] += sum(kernel_traffic(name, given))


def kernel_traffic(name: str, given: Mapping[str, Any]) -> tuple[int, int]:
    """The bytes that a Triton kernel reads, and those that it writes."""
    roles = next((own for part, own in _KERNELS.items() if part in name), None)
    if roles is None:
        raise NotImplementedError(f"what the kernel {name} reads and writes is not known")
    outputs, changed = (own.split() for own in roles)
    sizes = {key: _stored_bytes(value) for key, value in given.items() if isinstance(value, Tensor)}
    read = sum(size for key, size in sizes.items() if key not in outputs)
    return read, sum(sizes.get(key, 0) for key in (*outputs, *changed))


def _attention_flops(name: str, given: Mapping[str, Any]) -> int:
    """Every sequence is taken to be as long as the longest. Backward computes five products to forward's two."""
    if "max_k" in given:
        keys, reach = given["max_k"], (given.get("window_size") or [-1])[0] + 1
        seen = (keys + 1) / 2 if not 0 < reach < keys else reach - reach * (reach - 1) / (2 * keys)
    else:
        seen = (given["key"].shape[-2] + 1) / 2 if given.get("is_causal") else given["key"].shape[-2]
    return int((10 if "backward" in name else 4) * given["query"].numel() * seen)


def _moved(func: Any, name: str, given: dict[str, Any], result: Any) -> int:
    if name == "index_put":  # the backward of an index, which is in place unless a dispatch mode is on
        return _bytes(given["indices"]) + 3 * _bytes(given["values"])
    if name == "all_gather_copy_in":  # FSDP passes the whole buffer, of which this fills one rank's part
        return 2 * _bytes(given["all_gather_inputs"])
    arguments = func._schema.arguments
    changed = [own.name for own in arguments if own.alias_info and own.alias_info.is_write and own.name in given]
    if name.startswith("_fused_adam") and given.get("grad_scale") is None:
        changed.remove("grads")
    unread = {"out", arguments[0].name} if name in _OVERWRITING | _LOOKUPS else {"out"}
    read = _bytes([value for key, value in given.items() if key not in unread])
    return read + _bytes([given[key] for key in changed] or result) * (2 if name in _LOOKUPS else 1)


def _tensors(values: Any) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else [own for own in tree_leaves(values) if isinstance(own, Tensor)]


def _bytes(values: Any) -> int:
    return sum(_stored_bytes(tensor) for tensor in _tensors(values) if tensor.is_cuda)


def _stored_bytes(tensor: Tensor) -> int:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.element_size() * prod(size for size, stride in sizes if stride or not size)
