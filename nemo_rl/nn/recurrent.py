"""The causal convolution and the recurrences of hybrid models, on a packed microbatch with shared prefixes.

Both policy workers call these in place of the model's operators, so that nothing crosses from one sequence to another.
A shared prefix is computed once. The sequences that continue it start from its last state, through which their
gradients flow back. So the rows (tokens) form a *forest* of prefix trees, and a *level* is all runs of rows at one
depth. `packing/segments.py` describes the forest, and `kernels/recurrent.py` has the formulas.

Under context parallelism each rank has only some rows. These operators mix rows but not heads, so the ranks exchange
their inputs: each computes all rows of some heads, and then gets back all heads of the rows that it holds.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import lcm

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from nemo_rl.nn.collectives import RankGroup, all_to_all
from nemo_rl.nn.kernels.recurrent import ScanResult
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.packing.segments import Forest, Runs

# Mamba has a state for each row and channel. To save memory, its scan takes a block of channels at a time, and
# recomputes the states in the backward pass. This is about how many state values one block has.
MAMBA_STATES = 2**26


@dataclass(frozen=True)
class Recurrences:
    """The operators for one microbatch. Each takes and returns this rank's rows.

    They are never compiled, because a compiled graph must not depend on the forest.
    """

    forest: Forest
    kernels: Kernels
    context: RankGroup = None  # the context-parallel group

    @torch.compiler.disable
    def conv(self, inputs: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
        """A depthwise causal convolution of `inputs` [rows, channels] with `weight` [channels, width]."""
        order, inverse = self.forest.order
        channels, width = weight.shape
        inputs = self._to_local_heads(inputs, channels, order)
        tails = None  # the inputs that precede each segment
        tail_rows = self.forest.tails(width - 1)
        if tail_rows is not None:
            tails = inputs[tail_rows].masked_fill(tail_rows[..., None] < 0, 0)
        weight = self._local_part(weight)
        if bias is not None:
            bias = self._local_part(bias)
        outputs = self.kernels.causal_conv(inputs, weight, bias, tails, self.forest.runs, silu)
        return self._to_local_rows(outputs, channels, inverse)

    @torch.compiler.disable
    def delta_rule(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        """The gated delta rule, as in Qwen3-Next."""
        return self._run_by_level(self.kernels.delta_rule, value.shape[1], query, key, value, decay, beta)

    @torch.compiler.disable
    def mamba2(self, query: Tensor, key: Tensor, value: Tensor, decay: Tensor) -> Tensor:
        """Mamba-2's scan, which is linear attention with a decay."""
        return self._run_by_level(self.kernels.linear_attention, value.shape[1], query, key, value, decay)

    @torch.compiler.disable
    def mamba(self, query: Tensor, key: Tensor, value: Tensor, step: Tensor, rates: Tensor) -> Tensor:
        """Mamba's selective scan: `state = exp(step * rates) * state + step * key * value`, `output = state . query`.

        `query` and `key` are [rows, state dim], `value` and `step` [rows, channels], and `rates` [channels, state dim].
        """
        scan = partial(_selective_scan, self.kernels, self._local_part(rates))
        return self._run_by_level(scan, value.shape[1], query[:, None], key[:, None], value, step)

    def _run_by_level(self, kernel: Callable[..., ScanResult], heads: int, *inputs: Tensor) -> Tensor:
        """Call `kernel(*inputs, first_states, runs)` on each level, starting from the previous level's states."""
        levels = self.forest.levels
        ordered_inputs = [self._to_local_heads(tensor, heads, levels.order) for tensor in inputs]
        if len(levels.runs) == 1:  # this case saves the copies of a split and a concatenation
            output, _ = kernel(*ordered_inputs, None, levels.runs[0])
            return self._to_local_rows(output, heads, levels.inverse)

        level_sizes = [sum(runs.lengths) for runs in levels.runs]
        split_inputs = [tensor.split(level_sizes) for tensor in ordered_inputs]
        outputs: list[Tensor] = []
        last_states: Tensor | None = None
        for level, runs in enumerate(levels.runs):
            first_states = None if last_states is None else last_states.index_select(0, levels.parents[level - 1])
            output, last_states = kernel(*(parts[level] for parts in split_inputs), first_states, runs)
            outputs.append(output)
        return self._to_local_rows(torch.cat(outputs), heads, levels.inverse)

    def _to_local_heads(self, tensor: Tensor, heads: int, order: Tensor | None) -> Tensor:
        """From this rank's rows of all heads to all rows, in `order`, of this rank's heads.

        `tensor` is [rows, heads, ...]. If it has fewer than `heads` heads, each is shared, as key heads are in GQA.
        """
        if self.context is not None:
            ranks = self.context.size()
            needed_heads = heads if heads % ranks else lcm(tensor.shape[1], ranks)
            if needed_heads > tensor.shape[1]:
                tensor = tensor.repeat_interleave(needed_heads // tensor.shape[1], 1)
            by_rank = self._split_heads(tensor.movedim(1, 0)).transpose(1, 2)  # [ranks, rows, heads per rank, ...]
            tensor = all_to_all(by_rank.flatten(0, 1), self.context)
        return tensor if order is None else tensor.index_select(0, order)

    def _to_local_rows(self, outputs: Tensor, heads: int, inverse: Tensor | None) -> Tensor:
        """The inverse of `_to_local_heads`."""
        if inverse is not None:
            outputs = outputs.index_select(0, inverse)
        if self.context is None:
            return outputs
        by_rank = all_to_all(outputs, self.context).unflatten(0, (self.context.size(), -1))
        return by_rank.transpose(0, 1).flatten(1, 2)[:, :heads]

    def _local_part(self, parameter: Tensor) -> Tensor:
        """This rank's heads of a parameter [heads, ...]."""
        return parameter if self.context is None else self._split_heads(parameter)[self.context.rank()]

    def _split_heads(self, by_head: Tensor) -> Tensor:
        """From [heads, ...] to [ranks, heads per rank, ...]. Heads of zeros are added to make the shares equal."""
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
) -> ScanResult:
    """Mamba's scan over one level, in blocks of channels."""

    def scan(
        rates: Tensor, query: Tensor, key: Tensor, value: Tensor, step: Tensor, state: Tensor | None
    ) -> ScanResult:
        step = step.float()[..., None]
        increments = (step * value[..., None] * key).flatten(1)  # [rows, channels * state dim]
        log_decay = (step * rates).flatten(1)
        first_states = None if state is None else state.flatten(1)
        states, last_states = kernels.linear_scan(increments, log_decay, first_states, runs)
        outputs = (states.unflatten(1, rates.shape) * query).sum(-1).to(value.dtype)
        return outputs, None if last_states is None else last_states.unflatten(1, rates.shape)

    block_size = max(1, MAMBA_STATES // (len(value) * rates.shape[1]))
    rate_blocks = rates.split(block_size)

    def split_channels(tensor: Tensor | None) -> Sequence[Tensor | None]:
        if tensor is None or tensor.shape[1] != len(rates):  # all channels share it
            return [tensor] * len(rate_blocks)
        return tensor.split(block_size, 1)

    blocks = zip(rate_blocks, *map(split_channels, (query, key, value, step, state)), strict=True)
    results = [checkpoint(scan, *block, use_reentrant=False) for block in blocks]
    outputs, last_states = zip(*results, strict=True)
    return torch.cat(outputs, 1), torch.cat(last_states, 1) if runs.are_continued else None
