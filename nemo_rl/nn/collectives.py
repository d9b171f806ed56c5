"""Collectives with gradients. Each is one operation forward and its counterpart backward.

With no group, or a group of one, each returns its input. torch's own differentiable all-gather is not used: on
gloo it gives wrong gradients when the incoming one is not contiguous.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

type RankGroup = dist.ProcessGroup | None
type _Operation = Callable[[Tensor, dist.ProcessGroup], Tensor]


def reduce_from_group(tensor: Tensor, group: RankGroup) -> Tensor:
    """All-reduce forward, identity backward: for a result on which all ranks then do the same computation."""
    return _apply(tensor, group, _sum, _same)


def copy_to_group(tensor: Tensor, group: RankGroup) -> Tensor:
    """Identity forward, all-reduce backward: for a replicated tensor that each rank uses for different work."""
    return _apply(tensor, group, _same, _sum)


def gather(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """All-gather forward, reduce-scatter backward: for a result that each rank uses for different work."""
    return _apply(tensor, group, _join, _sum_slice, dim)


def scatter_sum(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """Reduce-scatter forward, all-gather backward: sum over the ranks, and leave each a slice."""
    return _apply(tensor, group, _sum_slice, _join, dim)


def split(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """Take this rank's slice of a replicated tensor forward, and all-gather backward."""
    return _apply(tensor, group, _slice, _join, dim)


def gather_from_group(tensor: Tensor, group: RankGroup, dim: int = 0) -> Tensor:
    """All-gather forward, slice backward: for a result on which all ranks then do the same computation."""
    return _apply(tensor, group, _join, _slice, dim)


def exchange(
    tensor: Tensor, group: dist.ProcessGroup, sent: list[int] | None = None, received: list[int] | None = None
) -> Tensor:
    """All-to-all both ways: send each rank its slice of the rows. Slices are equal, unless their sizes are given."""
    return _apply(tensor, group, partial(_all_to_all, sent, received), partial(_all_to_all, received, sent))


def _apply(tensor: Tensor, group: RankGroup, forward: _Operation, backward: _Operation, dim: int = 0) -> Tensor:
    if group is None or group.size() == 1:
        return tensor
    return _Pair.apply(tensor.movedim(dim, 0), group, forward, backward).movedim(0, dim)


class _Pair(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: dist.ProcessGroup, ahead: _Operation, back: _Operation) -> Tensor:
        ctx.group, ctx.back = group, back
        return ahead(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(gradient, ctx.group), None, None, None


def _same(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return tensor.view_as(tensor)


def _sum(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


def _slice(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    return tensor.chunk(group.size())[group.rank()].clone()


def _join(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    joined = tensor.new_empty(group.size() * len(tensor), *tensor.shape[1:])
    _all_gather(joined, tensor.contiguous(), group=group)
    return joined


def _all_to_all(sent: list[int] | None, received: list[int] | None, tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    result = tensor.new_empty(len(tensor) if received is None else sum(received), *tensor.shape[1:])
    dist.all_to_all_single(result, tensor.contiguous(), received, sent, group=group)
    return result


def _sum_slice(tensor: Tensor, group: dist.ProcessGroup) -> Tensor:
    own = tensor.new_empty(len(tensor) // group.size(), *tensor.shape[1:])
    _reduce_scatter(own, tensor.contiguous(), group=group)
    return own


# torch 2.11 has only the second names, which 2.14 deprecates.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
