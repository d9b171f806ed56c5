"""What a generation engine does."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.nn.sampling import Sampling

# Decoding steps in one call of `generate`. More would delay new requests; fewer would spend longer on the calls.
STEPS_PER_CALL = 8

type StopReason = Literal["stop_token", "stop_string", "length"]
# What a refit does to the cache of the requests that are running. With None, none may be.
type InFlight = Literal["keep", "recompute"] | None


@dataclass(frozen=True)
class Request:
    """One sample. It depends on its seed and index, not on what it is batched with."""

    prompt: NDArray[np.int32]
    sampling: Sampling
    max_new_tokens: int
    seed: int  # of its group, whose samples share a prompt and so are computed together
    index: int = 0  # within that group, whose later turns count on
    stop_strings: tuple[str, ...] = ()  # besides the run's
    # Its number within the group, if further turns may follow. Engines then keep its cache until the group is released.
    episode: int | None = None


@dataclass(frozen=True)
class Completion:
    tokens: NDArray[np.int32]  # the one that stopped it included
    logprobs: NDArray[np.float32]  # under the distribution that was sampled
    versions: NDArray[np.int32]  # of the weights that sampled each token
    stop_reason: StopReason
    # For router replay, [tokens fed, layers with experts, choices]. The prompt and all but the last token were fed.
    experts: NDArray[np.int16] | None = None
    text: str | None = None  # if the engine has decoded it


class Engine(Protocol):
    keeps_tensors: bool  # whether it may read those of `load_weights` after that has returned

    def generate(self, requests: Mapping[int, Request]) -> dict[int, Completion]:
        """Add these requests to the unfinished ones, take a few steps, and return those that have now finished.

        The ranks of a replica get the same calls, so each sees a request at the same step.
        """

    def release(self, seeds: Collection[int]) -> None:
        """These groups have ended. Drop their unfinished requests, and what is kept for their next turns."""

    def start_refit(self) -> bool:
        """Return whether the base weights must come, or an adapter alone will do. A broken-off refit is given up."""

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take one bucket of a refit. A layer's LoRA factors come before its weight, which may come unasked."""

    def finish_refit(self, policy_version: int) -> None:
        """Raise unless every tensor has arrived. No request that starts from now on may use what was cached before."""
