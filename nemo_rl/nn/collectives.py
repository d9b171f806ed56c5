"""Differentiable collectives for tensor, sequence, context and expert parallelism.

Each runs one operation in the forward pass and its counterpart in the backward pass. With no group, or a group of one
rank, each returns its input. torch's differentiable all-gather is not used: on gloo it gives wrong gradients when the
incoming gradient is not contiguous.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

type RankGroup = dist.ProcessGroup | None
type _Operation = Callable[[Tensor, dist.ProcessGroup], Tensor]

# torch 2.11 has only the older names, `all_gather_into_tensor` and `reduce_scatter_tensor`, which 2.14 deprecates.
_torch_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_torch_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def reduce_from_group(tensor: Tensor, group: RankGroup) -> Tensor:
    """All-reduce forward, identity backward. Use it if all ranks then do the same computation on the result."""
    return _apply(tensor, group, forward=_all_reduce, backward=_identity)


def copy_to_group(tensor: Tensor, group: RankGroup) -> Tensor:
    """Identity forward, all-reduce backward. Use it on a replicated tensor that each rank uses for different work."""
    return _apply(tensor, group, forward=_identity, backward=_all_reduce)


def gather_from_group(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """All-gather forward, slice backward. Use it if all ranks then do the same computation on the result."""
    return _apply(tensor, group, forward=_all_gather, backward=_local_slice, dim=dim)


def scatter_to_group(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """Take this rank's slice of a replicated tensor forward, and all-gather backward."""
    return _apply(tensor, group, forward=_local_slice, backward=_all_gather, dim=dim)


def all_gather(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """All-gather forward, reduce-scatter backward. Use it if each rank uses the result for different work."""
    return _apply(tensor, group, forward=_all_gather, backward=_reduce_scatter, dim=dim)


def reduce_scatter(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """Reduce-scatter forward, all-gather backward: sum over the ranks, and leave each rank a slice of the sum."""
    return _apply(tensor, group, forward=_reduce_scatter, backward=_all_gather, dim=dim)


def all_to_all(
    tensor: Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """Send each rank its slice of the rows, and return the gradients the same way.

    `sent` and `received` are the numbers of rows for and from each rank. Without them, the slices are equal.
    """
    forward = partial(_all_to_all, sent=sent, received=received)
    backward = partial(_all_to_all, sent=received, received=sent)
    return _apply(tensor, group, forward, backward)


def _apply(tensor: Tensor, group: RankGroup, forward: _Operation, backward: _Operation, dim: int = 0) -> Tensor:
    if group is None or group.size() == 1:
        return tensor
    return _Collective.apply(tensor.movedim(dim, 0), group, forward, backward).movedim(0, dim)


class _Collective(torch.autograd.Function):
    """Runs `forward_op` on the tensor, and `backward_op` on its gradient. Both split or join along axis 0."""

    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, group: dist.ProcessGroup, forward_op: _Operation, backward_op: _Operation
    ) -> Tensor:
        ctx.group = group
        ctx.backward_op = backward_op
        return forward_op(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.backward_op(gradient, ctx.group), None, None, None


def _identity(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    # Copy when compiling. If a compiled graph returns a view of its input, torch 2.14 rebuilds the view from the input,
    # and so skips the backward of `_Collective`. The gradient would be wrong, with no error.
    return tensor.clone() if torch.compiler.is_compiling() else tensor.view_as(tensor)


def _all_reduce(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _local_slice(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return tensor.chunk(group.size())[group.rank()].clone()


def _all_gather(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    gathered = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
    _torch_all_gather(gathered, tensor.contiguous(), group=group)
    return gathered


def _reduce_scatter(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    local_sum = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    _torch_reduce_scatter(local_sum, tensor.contiguous(), group=group)
    return local_sum


def _all_to_all(tensor: Tensor, group: dist.ProcessGroup, sent: list[int] | None, received: list[int] | None) -> Tensor:
    result = tensor.new_empty(len(tensor) if received is None else sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=group)
    return result
