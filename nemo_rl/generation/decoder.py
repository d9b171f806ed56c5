"""What the transformers engine needs of a *decoder*, which computes next-token logits and keeps the KV cache.

There are two. `paged/` is the fast one, for Llama and its close relatives. `general_decoder.py` runs the forward of any
transformers model. Each is checked against the model's plain forward before it is used.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.errors import first_line

# The relative error that the checks allow in logprobs. It is well above what rounding gives.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 5e-2}
FORWARD_OVERHEAD_TOKENS = 48  # an extra forward costs about as much as computing this many tokens


class DecoderState(Protocol):
    """Rows of tokens that the model has read, with their KV cache.

    Most methods of `Decoder` *consume* a state: they may change it in place, so it must not be used again.
    """

    @property
    def logits(self) -> Tensor:
        """[rows, vocabulary], for the next token."""

    @property
    def nbytes(self) -> int:
        """The memory that keeping this state takes, at most."""

    def tokens_of(self, row: int) -> NDArray[np.int64]: ...

    def experts_of(self, row: int) -> NDArray[np.int16] | None:
        """The experts that a row's tokens were routed to, if they are recorded."""


class Decoder[State: DecoderState](Protocol):
    can_pad: bool  # whether the rows of a state may have different lengths
    can_join: bool  # whether states can be joined into one batch

    @property
    def can_resume(self) -> bool:
        """Whether `copy_row` and `resume` work."""

    def prefill(self, prompts: Sequence[Sequence[int]]) -> State:
        """Compute a state with a row for each prompt. The prompts must have one length, unless `can_pad`."""

    def extend(self, state: State, rows: Sequence[tuple[int, int]]) -> State:
        """Take one decoding step. Each new row is given as (row of `state`, token to append). Consumes `state`."""

    def recompute(self, state: State, rows: list[int]) -> State:
        """Prefill these rows again after a refit. They keep the experts that sampling chose. Consumes `state`."""

    def copy_row(self, state: State, row: int) -> State:
        """A new state with only this row. `state` stays as it is."""

    def can_shorten(self, state: State) -> bool:
        """Whether `shorten` works on this state."""

    def shorten(self, state: State, count: int) -> State:
        """Remove the last `count` tokens. The result has stale logits, so it is only for `resume`. Consumes `state`."""

    def resume(self, states: Sequence[State], new_tokens: Sequence[Sequence[int]]) -> State:
        """Append the same number of tokens to each one-row state, in one forward. Consumes the states.

        There may be only one state, unless `can_join`.
        """

    def is_worth_joining(self, first: State, second: State) -> bool:
        """Whether one batch would decode faster than two."""

    def join(self, *states: State) -> State:
        """Stack the rows of all states. Consumes them."""

    def release(self) -> None:
        """Free the memory of the cache. No state may be used afterwards."""

    def notice_moved_weights(self) -> None:
        """Go on with the model's parameters, which now point to other memory."""


@torch.no_grad()
def fault_of(model: Any, logits: Callable[[], Tensor], sequences: Sequence[Sequence[int]]) -> str | None:
    """Compare `logits()` with each sequence's next-token logits, as the model computes them alone and without a cache.

    Returns one line on how it failed or differed, or None if the two agree.
    """
    inputs = [torch.tensor([sequence], device=model.device) for sequence in sequences]
    plain_logits = torch.cat([model(ids, use_cache=False).logits[:, -1] for ids in inputs])
    try:
        actual_logits = logits()
    except Exception as failure:  # each kind of cache raises different errors, and so do compilers
        return first_line(failure)
    return difference(actual_logits, plain_logits, model.dtype)


def difference(logits: Tensor, plain_logits: Tensor, dtype: torch.dtype) -> str | None:
    """One line on how far the two are apart as logprobs, or None if rounding in `dtype` explains it."""
    expected = plain_logits.float().log_softmax(-1)
    error = ((logits.float().log_softmax(-1) - expected).norm() / expected.norm()).item()
    return None if error <= TOLERANCE[dtype] else f"its logprobs differ by a relative {error:.1e}"
