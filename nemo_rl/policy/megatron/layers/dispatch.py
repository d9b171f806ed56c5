"""Moving each token to the experts that were chosen for it, and summing their outputs.

Each pair of a token and a chosen expert travels as one row. It first goes to the rank of the expert-parallel group that
has the expert. If that rank has only some of the expert's units, the row then goes to every rank of its expert
tensor-parallel group.

All sums, forward and backward, gather their terms and add them in a fixed order. Megatron's dispatcher adds them
atomically in the compute dtype, so that its results differ from run to run on a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.nn.collectives import all_gather, all_to_all
from nemo_rl.nn.experts import sorted_by_expert

# A rank's experts. They take rows that are sorted by expert, the routing weight of each row, and each expert's count.
type LocalExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ExpertGroups:
    """The ranks that hold one copy of a layer's experts between them."""

    expert: dist.ProcessGroup  # these ranks have different experts
    tensor: dist.ProcessGroup  # these have different units of the same experts
    both: dist.ProcessGroup  # all of them, with the tensor axis innermost


def run_experts(
    experts: LocalExperts, num_experts: int, groups: ExpertGroups, hidden: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    """Return each token's weighted sum of its experts' outputs. All ranks of `groups` must call it together.

    `hidden` is [tokens, hidden]. `chosen` has the experts' indices, and `weights` their weights: [tokens, choices].
    """
    order, counts = sorted_by_expert(chosen, num_experts)
    by_expert = _Order(order, copies=chosen.shape[1])
    rows = by_expert.spread(hidden)
    row_weights = weights.flatten().index_select(0, order)
    if groups.both.size() == 1:
        outputs = experts(rows, row_weights, counts)
    else:
        outputs = _run_on_owners(experts, groups, rows, row_weights, counts)
    return by_expert.collect(outputs)


def counts_on_host(counts: Tensor, rows_of_this_rank: int) -> Tensor:
    """Copy all ranks' counts, [..., experts], to the host. This is the only wait for the GPU in a layer.

    `nemo-rl estimate` replaces it by a function that needs only `rows_of_this_rank`.
    """
    return counts.cpu()


def _run_on_owners(
    experts: LocalExperts, groups: ExpertGroups, rows: Tensor, row_weights: Tensor, counts: Tensor
) -> Tensor:
    """Like `experts`, for rows of all experts."""
    expert_ranks = groups.expert.size()
    tensor_ranks = groups.tensor.size()
    expert_rank = groups.expert.rank()
    tensor_rank = groups.tensor.rank()
    # [sender's tensor rank, sender's expert rank, owner's expert rank, experts of an owner]
    all_counts = all_gather(counts, groups.both).view(expert_ranks, tensor_ranks, expert_ranks, -1).transpose(0, 1)
    totals = counts_on_host(all_counts.flatten(2), len(rows)).view(all_counts.shape).sum(3)
    sent = totals[tensor_rank, expert_rank].tolist()
    received = totals[tensor_rank, :, expert_rank].tolist()
    shared = [sum(received)] * tensor_ranks
    gathered = totals[:, :, expert_rank].sum(1).tolist()

    def deliver(values: Tensor) -> Tensor:
        values = all_to_all(values, groups.expert, sent, received)
        if tensor_ranks > 1:
            values = all_to_all(torch.cat([values] * tensor_ranks), groups.tensor, shared, gathered)
        return values

    # The rows arrive sorted by sender, and only then by expert.
    arriving = all_counts[:, :, expert_rank].flatten(0, 1)  # [senders, local experts]
    local_indices = torch.arange(arriving.shape[1], device=rows.device).repeat(len(arriving))
    expert_of_row = local_indices.repeat_interleave(arriving.flatten(), output_size=sum(gathered))
    by_expert = _Order(expert_of_row.argsort(stable=True), copies=1)
    local_rows = by_expert.spread(deliver(rows))
    local_weights = by_expert.spread(deliver(row_weights))
    outputs = by_expert.collect(experts(local_rows, local_weights, arriving.sum(0)))

    if tensor_ranks > 1:
        partial_sums = all_to_all(outputs, groups.tensor, gathered, shared)
        outputs = partial_sums.unflatten(0, (tensor_ranks, sum(received))).sum(0)
    return all_to_all(outputs, groups.expert, received, sent)


class _Order:
    """A reordering of rows, each of which is first repeated `copies` times. Each method is the other's backward."""

    def __init__(self, order: Tensor, copies: int) -> None:
        self._sources = order // copies
        self._places = order.argsort()
        self._copies = copies

    def spread(self, values: Tensor) -> Tensor:
        """Repeat the rows, and put them in order."""
        return _LinearMap.apply(values, self._spread, self._collect)

    def collect(self, values: Tensor) -> Tensor:
        """Undo the order, and sum the copies of each row."""
        return _LinearMap.apply(values, self._collect, self._spread)

    def _spread(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._sources)

    def _collect(self, values: Tensor) -> Tensor:
        values = values.index_select(0, self._places)
        return values if self._copies == 1 else values.unflatten(0, (-1, self._copies)).sum(1)


class _LinearMap(torch.autograd.Function):
    """Applies a linear map forward, and its transpose backward."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, function: Callable[[Tensor], Tensor], transpose: Any) -> Tensor:
        ctx.transpose = transpose
        return function(values)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.transpose(gradient), None, None
