"""The causal convolution and the recurrences in plain torch, on runs of rows that lie end to end.

A recurrence takes the state that each run starts from (None for zeros), and returns an output for each row and,
if the runs are continued, the float32 state that each ends with. A `decay` is the logarithm of a state's factor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

import torch
from torch import Tensor
from torch.nn import functional

from nemo_rl.base.upload import upload
from nemo_rl.packing.forest import Runs

CHUNK = 64  # rows that are computed at once; states are carried only from chunk to chunk

type Scanned = tuple[Tensor, Tensor | None]  # the outputs, and the last states


def causal_conv(
    inputs: Tensor,  # [rows, channels]
    weight: Tensor,  # [channels, width]
    bias: Tensor | None,
    tails: Tensor | None,  # [runs, width - 1, channels]: the inputs that precede each run, or None for zeros
    runs: Runs,
    silu: bool,
) -> Tensor:
    channels, reach = len(weight), weight.shape[1] - 1
    tails = inputs.new_zeros(len(runs.lengths), reach, channels) if tails is None else tails
    joined = torch.cat([*chain(*zip(tails.unbind(), inputs.split(runs.lengths), strict=True))])
    outputs = functional.conv1d(joined.T[None], weight[:, None], bias, groups=channels)[0].T
    outputs = torch.cat(outputs.split([size for length in runs.lengths for size in (length, reach)][:-1])[::2])
    return functional.silu(outputs) if silu else outputs


def delta_rule(
    query: Tensor,  # [rows, key heads, key dim], as is key; both are normalised here
    key: Tensor,
    value: Tensor,  # [rows, heads, dim]
    decay: Tensor,  # [rows, heads], as is beta
    beta: Tensor,
    state: Tensor | None,  # [runs, heads, key dim, dim]
    runs: Runs,
) -> Scanned:
    """S = exp(decay) S;  S += beta k (v - S'k)';  output = S'q / sqrt(key dim)"""
    query, key = (own * (own.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for own in (query.float(), key.float()))
    return _chunkwise(query * query.shape[-1] ** -0.5, key, value, decay, beta, state, runs)


def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None, runs: Runs
) -> Scanned:
    """S = exp(decay) S + k v';  output = S'q. This is Mamba2's scan. Shapes are those of `delta_rule`."""
    return _chunkwise(query, key, value, decay, None, state, runs)


def linear_scan(inputs: Tensor, decay: Tensor, state: Tensor | None, runs: Runs) -> Scanned:
    """s = exp(decay) s + input;  output = s. Both are [rows, channels], and states [runs, channels]."""
    chunks = _chunks(runs)
    added, decay = chunks.cut(inputs), chunks.cut(decay)
    sums = list(added.unbind(1))
    for row, factor in enumerate(decay.exp().unbind(1)[1:], 1):
        sums[row] = torch.addcmul(sums[row], factor, sums[row - 1])
    factors = decay.cumsum(1).exp()
    state = added.new_zeros(len(runs.lengths), inputs.shape[1]) if state is None else state
    starts, last = chunks.carry(lambda own, factor, total: factor * own + total, state, factors[:, -1], sums[-1])
    outputs = torch.addcmul(torch.stack(sums, 1), factors, starts[:, None])
    return chunks.join(outputs).to(inputs.dtype), last if runs.are_continued else None


def _chunkwise(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor | None, state: Tensor | None, runs: Runs
) -> Scanned:
    """Within a chunk, the recurrence is attention whose scores are scaled by the decay between the two rows."""
    chunks, heads = _chunks(runs), value.shape[1]
    q, k, v, g = (chunks.cut(own).transpose(1, 2) for own in (query, key, value, decay[..., None]))
    q, k = (own.repeat_interleave(heads // own.shape[1], 1) for own in (q, k))  # all are [chunks, heads, rows, dim]
    # Each entry is summed on its own. A difference of two running sums would round by where the chunk starts.
    between = g.expand(-1, -1, -1, g.shape[2]).tril(-1).cumsum(2).exp().tril()
    from_start = g.cumsum(2).exp()
    writes, factor = (k * between[:, :, -1, :, None]).mT, from_start[:, :, -1:]
    state = v.new_zeros(len(runs.lengths), heads, k.shape[3], v.shape[3]) if state is None else state
    if beta is None:
        starts, last = chunks.carry(lambda own, factor, added: factor * own + added, state, factor, writes @ v)
    else:
        # What a row writes depends on what the earlier ones wrote, which is a triangular system. Its solution is
        # a part that the chunk alone gives, less one that is read from the state.
        beta = chunks.cut(beta[..., None]).transpose(1, 2)
        system, sides = beta * (k @ k.mT) * between, beta * torch.cat([v, from_start * k], 3)
        solved = torch.linalg.solve_triangular(system, sides, upper=False, unitriangular=True)
        v, reads = solved.split([v.shape[3], k.shape[3]], 3)
        starts, last = chunks.carry(_delta_step, state, factor, writes, v, reads)
        v = v - reads @ starts
    outputs = from_start * (q @ starts) + (q @ k.mT * between) @ v
    return chunks.join(outputs.transpose(1, 2)).to(value.dtype), last if runs.are_continued else None


def _delta_step(state: Tensor, factor: Tensor, writes: Tensor, value: Tensor, reads: Tensor) -> Tensor:
    return factor * state + writes @ (value - reads @ state)


@dataclass(frozen=True)
class _Chunks:
    """Runs as chunks: the first chunk of each, longest run first; then the second of those that have one; and so on."""

    size: int
    counts: list[int]  # of first chunks, of second ones, ...
    places: Tensor  # [rows]: of each row among the chunks' rows
    order: Tensor  # [runs]: longest first

    def cut(self, rows: Tensor) -> Tensor:
        """[chunks, size, ...] in float32. A run's last chunk is filled with zeros, which leave a state as it is."""
        empty = rows.new_zeros(sum(self.counts) * self.size, *rows.shape[1:], dtype=torch.float32)
        return empty.index_copy_(0, self.places, rows.float()).unflatten(0, (-1, self.size))

    def join(self, chunks: Tensor) -> Tensor:
        return chunks.flatten(0, 1).index_select(0, self.places)

    def carry(self, step: Callable[..., Tensor], state: Tensor, *by_chunk: Tensor) -> tuple[Tensor, Tensor]:
        """Apply `step` along all runs at once. Return the state at the start of each chunk and the end of each run."""
        state, starts, ended = state.float().index_select(0, self.order), [], []
        for count, *parts in zip(self.counts, *(own.split(self.counts) for own in by_chunk), strict=True):
            state, done = state.split([count, len(state) - count])
            starts.append(state)
            ended.append(done)
            state = step(state, *parts)
        return torch.cat(starts), torch.cat([state, *reversed(ended)]).index_select(0, self.order.argsort())


@lru_cache(maxsize=64)  # all layers have the same runs
def _chunks(runs: Runs) -> _Chunks:
    lengths = torch.tensor(runs.lengths)
    size = min(CHUNK, max(runs.lengths), 2 * sum(runs.lengths) // len(lengths))  # short runs must not be mostly filling
    order = lengths.argsort(descending=True, stable=True)
    counts = (lengths[:, None] > torch.arange(0, max(runs.lengths), size)).sum(0)
    owners = torch.arange(len(lengths)).repeat_interleave(lengths)
    within = torch.arange(len(owners)) - runs.host_offsets[owners]
    chunk = (counts.cumsum(0) - counts)[within // size] + order.argsort()[owners]
    return _Chunks(size, counts.tolist(), upload(chunk * size + within % size, runs.device), upload(order, runs.device))
