"""The causal convolution and the recurrences over the forest of a packed microbatch.

Nothing crosses from one sequence to another. A shared prefix is computed once, and those that continue it start
from its last state, through which their gradients flow back.

The ranks of a context-parallel group have the other rows. These operators mix rows but not heads, so for their
duration the ranks trade: each takes all rows of some heads.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import lcm

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from nemo_rl.nn.collectives import RankGroup, exchange
from nemo_rl.nn.kernels.recurrent import Scanned
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.packing.forest import Forest, Runs

# Mamba has a state for each row and channel. About so many values of them exist at a time, and none is kept.
MAMBA_STATES = 2**26


@dataclass(frozen=True)
class Recurrences:
    """Each method takes and returns this rank's rows. `kernels/recurrent.py` has the shapes and formulas."""

    forest: Forest
    kernels: Kernels
    context: RankGroup = None

    @torch.compiler.disable  # here and below: no compiled graph may depend on the forest
    def conv(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        (order, inverse), channels = self.forest.order, len(weight)
        inputs, tails = self._all_rows(inputs, channels, order), None
        if (rows := self.forest.tails(weight.shape[1] - 1)) is not None:
            tails = inputs[rows].masked_fill(rows[..., None] < 0, 0)
        weight, bias = self._own_heads(weight), None if bias is None else self._own_heads(bias)
        outputs = self.kernels.causal_conv(inputs, weight, bias, tails, self.forest.runs, silu)
        return self._own_rows(outputs, channels, inverse)

    @torch.compiler.disable
    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        return self._recur(self.kernels.delta_rule, value.shape[1], query, key, value, decay, beta)

    @torch.compiler.disable
    def mamba2(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor) -> Tensor:
        return self._recur(self.kernels.linear_attention, value.shape[1], query, key, value, decay)

    @torch.compiler.disable
    def mamba(self, query: Tensor, key: Tensor, value: Tensor, step: Tensor, rates: Tensor) -> Tensor:
        """s = exp(step * rates) s + step * key * value;  output = s . query

        Query and key are [rows, state dim], value and step [rows, channels], and rates [channels, state dim].
        """
        scan = partial(_selective_scan, self.kernels, self._own_heads(rates))
        return self._recur(scan, value.shape[1], query[:, None], key[:, None], value, step)

    def _recur(self, kernel: Callable[..., Scanned], heads: int, *inputs: Tensor) -> Tensor:
        levels = self.forest.levels
        sizes = [sum(runs.lengths) for runs in levels.runs]
        ordered = [self._all_rows(own, heads, levels.order) for own in inputs]
        if len(sizes) == 1:  # which saves the copies of a split and a join
            return self._own_rows(kernel(*ordered, None, levels.runs[0])[0], heads, levels.inverse)
        outputs: list[Tensor] = []
        state: Tensor | None = None
        for number, own in enumerate(zip(*(own.split(sizes) for own in ordered), strict=True)):
            start = None if state is None else state.index_select(0, levels.parents[number - 1])
            output, state = kernel(*own, start, levels.runs[number])
            outputs.append(output)
        return self._own_rows(torch.cat(outputs), heads, levels.inverse)

    def _all_rows(self, own: Tensor, heads: int, order: Tensor | None) -> Tensor:
        """`own` is [rows, heads, ...], or has fewer heads, each of which serves several."""
        if self.context is not None:
            ranks = self.context.size()
            wanted = heads if heads % ranks else lcm(own.shape[1], ranks)
            own = own.repeat_interleave(wanted // own.shape[1], 1) if wanted > own.shape[1] else own
            own = exchange(self._by_rank(own.movedim(1, 0)).transpose(1, 2).flatten(0, 1), self.context)
        return own if order is None else own.index_select(0, order)

    def _own_rows(self, outputs: Tensor, heads: int, inverse: Tensor | None) -> Tensor:
        outputs = outputs if inverse is None else outputs.index_select(0, inverse)
        if self.context is None:
            return outputs
        by_rank = exchange(outputs, self.context).unflatten(0, (self.context.size(), -1))
        return by_rank.transpose(0, 1).flatten(1, 2)[:, :heads]

    def _own_heads(self, parameter: Tensor) -> Tensor:
        return parameter if self.context is None else self._by_rank(parameter)[self.context.rank()]

    def _by_rank(self, by_head: Tensor) -> Tensor:
        """From [heads, ...] to [ranks, heads of one, ...]. Heads of zeros make the shares equal."""
        assert self.context is not None
        if missing := -len(by_head) % self.context.size():
            by_head = pad(by_head, (0, 0) * (by_head.ndim - 1) + (0, missing))
        return by_head.unflatten(0, (self.context.size(), -1))


def _selective_scan(
    kernels: Kernels,
    rates: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    step: Tensor,
    state: Tensor | None,
    runs: Runs,
) -> Scanned:
    def scan(rates: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor, state: Tensor | None) -> Scanned:
        step = step.float()[..., None]
        added, decay = (step * value[..., None] * key).flatten(1), (step * rates).flatten(1)
        states, last = kernels.linear_scan(added, decay, None if state is None else state.flatten(1), runs)
        outputs = (states.unflatten(1, rates.shape) * query).sum(-1).to(value.dtype)
        return outputs, None if last is None else last.unflatten(1, rates.shape)

    size = max(1, MAMBA_STATES // (len(value) * rates.shape[1]))
    blocks = rates.split(size)

    def by_block(own: Tensor | None) -> Sequence[Tensor | None]:
        return own.split(size, 1) if own is not None and own.shape[1] == len(rates) else [own] * len(blocks)

    parts = zip(blocks, *map(by_block, (query, key, value, step, state)), strict=True)
    outputs, lasts = zip(*(checkpoint(scan, *own, use_reentrant=False) for own in parts), strict=True)
    return torch.cat(outputs, 1), torch.cat(lasts, 1) if runs.are_continued else None
