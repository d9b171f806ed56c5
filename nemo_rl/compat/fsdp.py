"""Workarounds for torch's FSDP2 and DTensor, and uses of their private names. The DTensor worker needs them.

Written for torch 2.11 to 2.14.
"""

import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils.hooks import RemovableHandle


def local_tensor(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or a plain tensor itself.

    The public `to_local` makes a view, which fails while the storage is offloaded and has no memory.
    """
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def shard_slices(tensor: DTensor) -> tuple[slice, ...]:
    """Where this rank's shard lies in the whole tensor. torch tells only through its checkpointing protocol."""
    [chunk] = tensor.__create_chunk_list__()
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def silence_redistribute_warning() -> None:
    """Silence torch 2.14's warning of rounding when `full_tensor` takes two collectives. A gather is exact."""
    logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def reduce_unused_parameters(unit: Any) -> None:
    """Let an FSDP unit reduce a parameter that got no gradient on this rank, such as an expert without tokens.

    torch 2.11 lacks the setting.
    """
    if hasattr(unit, "set_reduce_scatter_unused_params"):
        unit.set_reduce_scatter_unused_params(True, recurse=False)


def units(root: Any) -> list[Any]:
    """The modules that `fully_shard` was applied to. Each gathers and reduces its parameters as one unit."""
    return [module for module in root.modules() if isinstance(module, FSDPModule)]


def units_that_can_defer_reduction(root: nn.Module) -> list[Any]:
    """The units with trained parameters.

    torch 2.14 fails to defer the gradient reduction of a unit that never ran, such as a frozen vision tower.
    """
    return [unit for unit in units(root) if any(parameter.requires_grad for parameter in _unit_parameters(unit))]


def start_gradients_at_zero(root: nn.Module) -> list[RemovableHandle]:
    """Give each gathered parameter a zero gradient in its unit's forward, until the returned hooks are removed.

    While reduction is deferred, torch 2.14 upcasts the gradients to float32. It then refuses to reduce them together
    with the gradient of a parameter which was unused until a later microbatch, and so has another dtype.
    """

    def allocate(unit: nn.Module, _inputs: object) -> None:
        for parameter in _unit_parameters(unit):
            if parameter.requires_grad and parameter.grad is None and parameter.dtype != torch.float32:
                parameter.grad = torch.zeros_like(parameter)

    return [unit.register_forward_pre_hook(allocate) for unit in units(root)]


def abandon_pass(root: Any) -> bool:
    """Reset FSDP's state after an exception in a pass. Return False under torch 2.11, which has no call for it."""
    if not isinstance(root, FSDPModule):
        return True
    if not hasattr(root, "reset_iter_state"):
        return False
    root.reset_iter_state()
    for unit in units(root):  # torch 2.14's reset leaves the gradients of the gathered parameters
        unit.unshard()
        for parameter in _unit_parameters(unit):
            parameter.grad = None
        unit.reshard()
    return True


def _unit_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    """The parameters of a unit, without those of the units inside it."""
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _unit_parameters(child)
