"""The causal convolution and the linear recurrences of hybrid models, in plain torch.

`nn/recurrent.py` calls these operators as it walks a packed microbatch's prefix trees. They run on a CPU and in float32
on a GPU, and they are the references that the kernels of `fused_recurrent.py` are checked against.

Every operator works on *runs*: consecutive ranges of rows (tokens) that do not see each other. The recurrences share
these conventions:

- `state` holds the initial state of each run. None means zeros.
- `decay` is the logarithm of the factor by which a row multiplies the state.
- The result is an output for each row, and each run's final state in float32. The final states are None unless
  `runs.are_continued`.

A recurrence is computed in chunks of rows. All rows of a chunk are computed at once, by matrix products, and only the
state passes from one chunk to the next.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn import functional

from nemo_rl.base.upload import upload
from nemo_rl.packing.segments import Runs

MAX_CHUNK_SIZE = 64  # in rows

type ScanResult = tuple[Tensor, Tensor | None]  # the outputs, and the final states
type _ChunkResult = tuple[Tensor, Tensor]  # the result for some chunks, and the states after them


def causal_conv(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, tails: Tensor | None, runs: Runs, silu: bool
) -> Tensor:
    """Apply a depthwise causal convolution to each run.

    Args:
        inputs: [rows, channels].
        weight: [channels, width].
        bias: [channels], or None.
        tails: [runs, width - 1, channels]. The inputs that precede each run. None means zeros.
        runs: Where the runs start and end.
        silu: Whether to apply SiLU to the result.

    Returns:
        [rows, channels].
    """
    channels, width = weight.shape
    history = width - 1

    # First convolve all rows as if they were one run. As an image, the input keeps its channels innermost in memory.
    image = inputs[None, :, None].permute(0, 3, 1, 2)  # [1, channels, rows, 1]
    outputs = functional.conv2d(image, weight[:, None, :, None], bias, padding=(history, 0), groups=channels)
    outputs = outputs.permute(0, 2, 3, 1).flatten(0, 2)[: len(inputs)]

    # The first `history` rows of each run have now seen the previous run. Recompute them from `tails`.
    first_rows, distinct = _first_rows(runs, history)
    if tails is None:
        tails = inputs.new_zeros(len(first_rows), history, channels)
    windows = torch.cat([tails, inputs[first_rows]], 1).unfold(1, width, 1)  # [runs, history, channels, width]
    corrected = (windows.float() * weight).sum(-1).flatten(0, 1)[distinct]
    if bias is not None:
        corrected = corrected + bias
    outputs = outputs.index_copy(0, first_rows.flatten()[distinct], corrected.to(outputs.dtype))
    return functional.silu(outputs) if silu else outputs


@lru_cache(maxsize=64)
def _first_rows(runs: Runs, count: int) -> tuple[Tensor, Tensor]:
    """Return the first `count` rows of each run, as [runs, count]. A shorter run repeats its last row.

    The second result indexes the entries of the flattened first result that are not such repeats.
    """
    rows = runs.host_offsets[:-1, None] + torch.arange(count)
    last_rows = runs.host_offsets[1:, None] - 1
    distinct = (rows <= last_rows).flatten().nonzero()[:, 0]
    return upload(rows.minimum(last_rows), runs.device), upload(distinct, runs.device)


def delta_rule(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor, state: Tensor | None, runs: Runs
) -> ScanResult:
    """The gated delta rule. With q and k scaled to unit length, and ' for the transpose, each row computes:

        S = exp(decay) S
        S = S + beta k (v - S'k)'
        output = S'q / sqrt(key dim)

    Args:
        query: [rows, key heads, key dim]. Several value heads may share a key head.
        key: [rows, key heads, key dim].
        value: [rows, heads, dim].
        decay: [rows, heads].
        beta: [rows, heads].
        state: [runs, heads, key dim, dim], or None.
        runs: Where the runs start and end.
    """
    chunks = _chunks_of(runs)
    _, heads, value_dim = value.shape
    key_dim = key.shape[2]
    q = chunks.split_by_head(query, heads)
    k = chunks.split_by_head(key, heads)
    v = chunks.split_by_head(value, heads)
    beta = chunks.split_by_head(beta[..., None], heads)
    pairwise_decay, decay_from_start, decay_to_end = _decay_factors(chunks.split_by_head(decay[..., None], heads))

    # Queries and keys are not normalised themselves. Their inverse norms scale the products, which are smaller tensors.
    query_scale = _inverse_norm(q) * key_dim**-0.5
    key_scale = _inverse_norm(k)
    pairwise_scale = pairwise_decay * key_scale.mT

    # What a row writes to the state depends on what the earlier rows of its chunk wrote. That is a triangular system.
    system = beta * key_scale * (k @ k.mT) * pairwise_scale
    identity = torch.eye(chunks.size, device=k.device)
    system_inverse = torch.linalg.solve_triangular(system, identity * beta, upper=False, unitriangular=True)

    if state is None:
        state = v.new_zeros(len(runs.lengths), heads, key_dim, value_dim)
    outputs, final_state = chunks.scan(
        _delta_rule_chunk,
        state,
        q=q,
        k=k,
        v=v,
        system_inverse=system_inverse,
        recall_scale=key_scale * decay_from_start,
        scores=query_scale * (q @ k.mT) * pairwise_scale,
        read_scale=query_scale * decay_from_start,
        write_scale=key_scale * decay_to_end,
        state_decay=decay_from_start[:, :, -1:],
    )
    return chunks.join(outputs.transpose(1, 2)).to(value.dtype), final_state


def _inverse_norm(states: Tensor) -> Tensor:
    return (torch.linalg.vector_norm(states, dim=3, keepdim=True).square() + 1e-6).rsqrt()


def _delta_rule_chunk(
    state: Tensor, *, k: Tensor, v: Tensor, system_inverse: Tensor, recall_scale: Tensor, **attention_inputs: Tensor
) -> _ChunkResult:
    """The delta rule is linear attention on corrected values: each value, less what the state recalls for its key."""
    residuals = torch.addcmul(v, recall_scale, k @ state, value=-1)
    return _linear_attention_chunk(state, k=k, v=system_inverse @ residuals, **attention_inputs)


def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, decay: Tensor, state: Tensor | None, runs: Runs
) -> ScanResult:
    """Linear attention with decay, which is Mamba2's scan. The shapes are those of `delta_rule`. Each row computes:

    S = exp(decay) S + k v'
    output = S'q
    """
    chunks = _chunks_of(runs)
    _, heads, value_dim = value.shape
    key_dim = key.shape[2]
    q = chunks.split_by_head(query, heads)
    k = chunks.split_by_head(key, heads)
    v = chunks.split_by_head(value, heads)
    pairwise_decay, decay_from_start, decay_to_end = _decay_factors(chunks.split_by_head(decay[..., None], heads))

    if state is None:
        state = v.new_zeros(len(runs.lengths), heads, key_dim, value_dim)
    outputs, final_state = chunks.scan(
        _linear_attention_chunk,
        state,
        q=q,
        k=k,
        v=v,
        scores=q @ k.mT * pairwise_decay,
        read_scale=decay_from_start,
        write_scale=decay_to_end,
        state_decay=decay_from_start[:, :, -1:],
    )
    return chunks.join(outputs.transpose(1, 2)).to(value.dtype), final_state


def _linear_attention_chunk(
    state: Tensor,
    *,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scores: Tensor,  # [chunks, heads, size, size]: the weight of each row's value in each row's output
    read_scale: Tensor,  # [chunks, heads, size, 1]: the factor on what each row reads from the incoming state
    write_scale: Tensor,  # [chunks, heads, size, 1]: the factor on what each row adds to the outgoing state
    state_decay: Tensor,  # [chunks, heads, 1, 1]: the factor by which the state shrinks over the whole chunk
) -> _ChunkResult:
    """A row sees the rows of its chunk through `scores`, as in attention, and all earlier rows through the state."""
    outputs = torch.addcmul(scores @ v, read_scale, q @ state)
    next_state = torch.addcmul(k.mT @ (write_scale * v), state_decay, state)
    return outputs, next_state


def _decay_factors(decay: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """From log decays of [chunks, heads, size, 1], return three factors by which a state shrinks within a chunk.

    They are: from row j to row i, at [..., i, j], and zero for j > i; from the chunk's start to each row; and from
    each row to the chunk's end.
    """
    size = decay.shape[2]
    # Each entry has a separate sum. A difference of two running sums would round according to where the chunk starts.
    pairwise = decay.expand(-1, -1, -1, size).tril(-1).cumsum(2).exp().tril()
    from_start = decay.cumsum(2).exp()
    to_end = pairwise[:, :, -1, :, None]
    return pairwise, from_start, to_end


def linear_scan(inputs: Tensor, decay: Tensor, state: Tensor | None, runs: Runs) -> ScanResult:
    """An elementwise recurrence, which is Mamba's scan. Each row computes `s = exp(decay) s + input`, and outputs s.

    `inputs` and `decay` are [rows, channels], and `state` is [runs, channels].
    """
    chunks = _chunks_of(runs)
    chunk_inputs = chunks.split(inputs)
    chunk_decay = chunks.split(decay)

    # Scan all chunks at once, as if each started from a state of zero.
    local_states = list(chunk_inputs.unbind(1))
    row_factors = chunk_decay.exp().unbind(1)
    for row in range(1, chunks.size):
        local_states[row] = torch.addcmul(local_states[row], row_factors[row], local_states[row - 1])

    # Find the state that each chunk really starts from, and add what remains of it at each row.
    decay_from_start = chunk_decay.cumsum(1).exp()
    if state is None:
        state = chunk_inputs.new_zeros(len(runs.lengths), inputs.shape[1])
    start_states, final_state = chunks.scan(
        _linear_scan_chunk, state, state_decay=decay_from_start[:, -1], added=local_states[-1]
    )
    outputs = torch.addcmul(torch.stack(local_states, 1), decay_from_start, start_states[:, None])
    return chunks.join(outputs).to(inputs.dtype), final_state


def _linear_scan_chunk(state: Tensor, *, state_decay: Tensor, added: Tensor) -> _ChunkResult:
    """Return the states before and after a chunk."""
    return state, state_decay * state + added


@dataclass(frozen=True)
class _Chunks:
    """How runs are cut into chunks of equal size, in an order that lets one loop advance all runs together.

    The first chunk of every run comes first, then the second chunk of every run that has one, and so on. Within each
    such step the longest run comes first, so the runs that have not ended are always the leading ones.
    """

    size: int  # rows per chunk
    runs_per_step: list[int]  # how many runs have a first chunk, a second chunk, ...
    row_slots: Tensor  # [rows]: the index of each row among the [chunks * size] rows of all chunks
    run_order: Tensor  # [runs]: the runs, longest first
    needs_final_state: bool

    def split(self, rows: Tensor) -> Tensor:
        """From [rows, ...] to [chunks, size, ...] in float32. The padding is zeros, which leave a state unchanged."""
        slots = rows.new_zeros(sum(self.runs_per_step) * self.size, *rows.shape[1:], dtype=torch.float32)
        return slots.index_copy_(0, self.row_slots, rows.float()).unflatten(0, (-1, self.size))

    def split_by_head(self, rows: Tensor, heads: int) -> Tensor:
        """From [rows, heads, dim] to [chunks, heads, size, dim]. If `rows` has fewer heads, each is repeated."""
        chunks = self.split(rows).transpose(1, 2)
        repeats = heads // rows.shape[1]
        return chunks[:, :, None].expand(-1, -1, repeats, -1, -1).contiguous().flatten(1, 2)

    def join(self, chunks: Tensor) -> Tensor:
        """From [chunks, size, ...] back to [rows, ...]."""
        return chunks.flatten(0, 1).index_select(0, self.row_slots)

    def scan(self, advance: Callable[..., _ChunkResult], state: Tensor, **chunk_inputs: Tensor) -> ScanResult:
        """Pass the state of every run through that run's chunks.

        Args:
            advance: Is called once per step, as `advance(state, **inputs)`, with one chunk of each unfinished run.
            state: [runs, ...]. The initial states.
            chunk_inputs: Tensors of [chunks, ...]. `advance` gets each step's part of them, under the same names.

        Returns:
            The results of `advance` for all chunks, and the final state of each run if that is needed.
        """
        state = state.float().index_select(0, self.run_order)
        inputs_by_step = {name: tensor.split(self.runs_per_step) for name, tensor in chunk_inputs.items()}
        results = []
        ended_states = []  # the shortest runs end first
        for step, unfinished in enumerate(self.runs_per_step):
            if unfinished < len(state):
                state, ended = state.split([unfinished, len(state) - unfinished])
                ended_states.append(ended)
            step_inputs = {name: parts[step] for name, parts in inputs_by_step.items()}
            result, state = advance(state, **step_inputs)
            results.append(result)

        if not self.needs_final_state:
            return torch.cat(results), None
        longest_first = torch.cat([state, *reversed(ended_states)])
        return torch.cat(results), longest_first.index_select(0, self.run_order.argsort())


@lru_cache(maxsize=64)  # all layers have the same runs
def _chunks_of(runs: Runs) -> _Chunks:
    lengths = torch.tensor(runs.lengths)
    size = _cheapest_chunk_size(lengths)
    run_order = lengths.argsort(descending=True, stable=True)
    runs_per_step = (lengths[:, None] > torch.arange(0, max(runs.lengths), size)).sum(0)
    first_chunk_of_step = runs_per_step.cumsum(0) - runs_per_step

    run_of_row = torch.arange(len(lengths)).repeat_interleave(lengths)
    position_in_run = torch.arange(len(run_of_row)) - runs.host_offsets[run_of_row]
    chunk_of_row = first_chunk_of_step[position_in_run // size] + run_order.argsort()[run_of_row]
    row_slots = chunk_of_row * size + position_in_run % size
    return _Chunks(
        size=size,
        runs_per_step=runs_per_step.tolist(),
        row_slots=upload(row_slots, runs.device),
        run_order=upload(run_order, runs.device),
        needs_final_state=runs.are_continued,
    )


def _cheapest_chunk_size(run_lengths: Tensor) -> int:
    """The chunk size with the lowest estimated cost for runs of these lengths.

    Large chunks waste work on padding when runs are short, and small chunks pass the state on more often.
    """
    sizes = torch.arange(1, MAX_CHUNK_SIZE + 1)
    chunk_counts = ((run_lengths[:, None] + sizes - 1) // sizes).sum(0)
    # A chunk's cost, in rows: its rows with padding, the products between them, and about 8 for passing on the state.
    chunk_costs = sizes + sizes**2 / 128 + 8
    return int(sizes[(chunk_counts * chunk_costs).argmin()])
