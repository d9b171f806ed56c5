"""The causal convolution and the recurrences in plain torch, on runs of rows that lie end to end.

A recurrence takes the state that each run starts from (None for zeros), and returns an output for each row and,
if the runs are continued, the float32 state that each ends with. A `decay` is the logarithm of a state's factor.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from nemo_rl.base.upload import upload
from nemo_rl.packing.segments import Runs

CHUNK = 64  # the most rows that are computed at once; states are carried only from chunk to chunk

type Scanned = tuple[Tensor, Tensor | None]  # the outputs, and the last states
type Step = tuple[Tensor, Tensor]  # the result for a chunk, and the state after it


def causal_conv(
    inputs: Tensor,  # [rows, channels]
    weight: Tensor,  # [channels, width]
    bias: Tensor | None,
    tails: Tensor | None,  # [runs, width - 1, channels]: the inputs that precede each run, or None for zeros
    runs: Runs,
    silu: bool,
) -> Tensor:
    # All rows are convolved as one run. Then each run's first rows, which saw the run before, are computed anew.
    reach, image = weight.shape[1] - 1, inputs[None, :, None].permute(0, 3, 1, 2)  # channels stay innermost
    outputs = functional.conv2d(image, weight[:, None, :, None], bias, padding=(reach, 0), groups=len(weight))
    outputs = outputs.permute(0, 2, 3, 1).flatten(0, 2)[: len(inputs)]
    firsts, within = _first_rows(runs, reach)
    before = inputs.new_zeros(len(firsts), reach, len(weight)) if tails is None else tails
    windows = torch.cat([before, inputs[firsts]], 1).unfold(1, reach + 1, 1)  # [runs, reach, channels, width]
    anew = (windows.float() * weight).sum(-1).flatten(0, 1)[within] + (0 if bias is None else bias)
    outputs = outputs.index_copy(0, firsts.flatten()[within], anew.to(outputs.dtype))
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
    chunks, heads = _chunks(runs), value.shape[1]
    q, k, v, g, beta = (chunks.by_head(own, heads) for own in (query, key, value, decay[..., None], beta[..., None]))
    between, from_start, to_end = _decays(g)
    # Queries and keys stay as they are. Their norms scale the products, which are smaller.
    of_q, of_k = ((torch.linalg.vector_norm(own, dim=3, keepdim=True).square() + 1e-6).rsqrt() for own in (q, k))
    of_q, between = of_q * q.shape[3] ** -0.5, between * of_k.mT
    # What a row writes depends on what the earlier rows of its chunk wrote, which is a triangular system.
    system, identity = beta * of_k * (k @ k.mT) * between, torch.eye(chunks.size, device=k.device)
    inverse = torch.linalg.solve_triangular(system, identity * beta, upper=False, unitriangular=True)

    def step(state: Tensor, inverse: Tensor, recalled: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Step:
        return _attend(state, q, k, inverse @ torch.addcmul(v, recalled, k @ state, value=-1), *rest)

    rest = of_q * (q @ k.mT) * between, of_q * from_start, of_k * to_end, from_start[:, :, -1:]
    state = v.new_zeros(len(runs.lengths), heads, k.shape[3], v.shape[3]) if state is None else state
    outputs, last = chunks.carry(step, state, inverse, of_k * from_start, q, k, v, *rest)
    return chunks.join(outputs.transpose(1, 2)).to(value.dtype), last


def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None, runs: Runs
) -> Scanned:
    """S = exp(decay) S + k v';  output = S'q. This is Mamba2's scan. Shapes are those of `delta_rule`."""
    chunks, heads = _chunks(runs), value.shape[1]
    q, k, v, g = (chunks.by_head(own, heads) for own in (query, key, value, decay[..., None]))
    between, from_start, to_end = _decays(g)
    state = v.new_zeros(len(runs.lengths), heads, k.shape[3], v.shape[3]) if state is None else state
    outputs, last = chunks.carry(_attend, state, q, k, v, q @ k.mT * between, from_start, to_end, from_start[:, :, -1:])
    return chunks.join(outputs.transpose(1, 2)).to(value.dtype), last


def linear_scan(inputs: Tensor, decay: Tensor, state: Tensor | None, runs: Runs) -> Scanned:
    """s = exp(decay) s + input;  output = s. Both are [rows, channels], and states [runs, channels]."""
    chunks = _chunks(runs)
    added, decay = chunks.cut(inputs), chunks.cut(decay)
    sums = list(added.unbind(1))
    for row, factor in enumerate(decay.exp().unbind(1)[1:], 1):
        sums[row] = torch.addcmul(sums[row], factor, sums[row - 1])
    factors = decay.cumsum(1).exp()
    state = added.new_zeros(len(runs.lengths), inputs.shape[1]) if state is None else state
    starts, last = chunks.carry(lambda own, factor, total: (own, factor * own + total), state, factors[:, -1], sums[-1])
    return chunks.join(torch.addcmul(torch.stack(sums, 1), factors, starts[:, None])).to(inputs.dtype), last


def _decays(decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For [chunks, heads, rows, 1]: the factor from each row to each later one, from the start, and to the end."""
    # Each entry is summed on its own. A difference of two running sums would round by where the chunk starts.
    between = decay.expand(-1, -1, -1, decay.shape[2]).tril(-1).cumsum(2).exp().tril()
    return between, decay.cumsum(2).exp(), between[:, :, -1, :, None]


def _attend(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, scores: Tensor, read: Tensor, written: Tensor, kept: Tensor
) -> Step:
    """Within a chunk, a recurrence is attention with these `scores`. Earlier rows are seen through the state."""
    return torch.addcmul(scores @ v, read, q @ state), torch.addcmul(k.mT @ (written * v), kept, state)


@lru_cache(maxsize=64)
def _first_rows(runs: Runs, count: int) -> tuple[Tensor, Tensor]:
    """[runs, count]: each run's first rows, with a short one's last repeated; and which of those are no repeats."""
    rows, last = runs.host_offsets[:-1, None] + torch.arange(count), runs.host_offsets[1:, None] - 1
    return upload(rows.minimum(last), runs.device), upload((rows <= last).flatten().nonzero()[:, 0], runs.device)


@dataclass(frozen=True)
class _Chunks:
    """Runs as chunks: the first chunk of each, longest run first; then the second of those that have one; and so on."""

    size: int
    counts: list[int]  # of first chunks, of second ones, ...
    places: Tensor  # [rows]: of each row among the chunks' rows
    order: Tensor  # [runs]: longest first
    are_continued: bool

    def cut(self, rows: Tensor) -> Tensor:
        """[chunks, size, ...] in float32. A run's last chunk is filled with zeros, which leave a state as it is."""
        empty = rows.new_zeros(sum(self.counts) * self.size, *rows.shape[1:], dtype=torch.float32)
        return empty.index_copy_(0, self.places, rows.float()).unflatten(0, (-1, self.size))

    def by_head(self, rows: Tensor, heads: int) -> Tensor:
        """From [rows, heads or fewer, dim] to [chunks, heads, size, dim]."""
        chunks = self.cut(rows).transpose(1, 2)
        return chunks[:, :, None].expand(-1, -1, heads // rows.shape[1], -1, -1).contiguous().flatten(1, 2)

    def join(self, chunks: Tensor) -> Tensor:
        return chunks.flatten(0, 1).index_select(0, self.places)

    def carry(self, step: Callable[..., Step], state: Tensor, *by_chunk: Tensor) -> Scanned:
        """Apply `step` along all runs at once. Return its result for each chunk, and the state at each run's end."""
        state, results, ended = state.float().index_select(0, self.order), [], []
        for count, *parts in zip(self.counts, *(own.split(self.counts) for own in by_chunk), strict=True):
            if count < len(state):
                state, done = state.split([count, len(state) - count])
                ended.append(done)
            result, state = step(state, *parts)
            results.append(result)
        last = (
            torch.cat([state, *reversed(ended)]).index_select(0, self.order.argsort()) if self.are_continued else None
        )
        return torch.cat(results), last


@lru_cache(maxsize=64)  # all layers have the same runs
def _chunks(runs: Runs) -> _Chunks:
    lengths = torch.tensor(runs.lengths)
    # A chunk costs its rows, filling included, the products between them, and about eight rows for its state.
    sizes = torch.arange(1, CHUNK + 1)
    costs = ((lengths[:, None] + sizes - 1) // sizes).sum(0) * (sizes + sizes**2 / 128 + 8)
    size = int(sizes[costs.argmin()])
    order = lengths.argsort(descending=True, stable=True)
    counts = (lengths[:, None] > torch.arange(0, max(runs.lengths), size)).sum(0)
    owners = torch.arange(len(lengths)).repeat_interleave(lengths)
    within = torch.arange(len(owners)) - runs.host_offsets[owners]
    chunk = (counts.cumsum(0) - counts)[within // size] + order.argsort()[owners]
    places, order = (upload(own, runs.device) for own in (chunk * size + within % size, order))
    return _Chunks(size, counts.tolist(), places, order, runs.are_continued)
