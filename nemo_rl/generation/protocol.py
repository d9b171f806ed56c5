"""What a generation engine does."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from nemo_rl.nn.sampling import Sampling

NOT_FINITE = "The model's logits are not finite. If training diverged, lower policy.optimizer.kwargs.lr."


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    samples: int
    max_new_tokens: int
    seed: int  # the request's samples depend on this alone, not on what it is batched with


@dataclass(frozen=True)
class Completion:
    tokens: list[int]  # the one that stopped it included
    logprobs: list[float]  # under the distribution that was sampled
    truncated: bool  # whether the length limit ended it, not a stop
    policy_version: int


# The position of a request among those given, and its samples.
type Group = tuple[int, list[Completion]]


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Group]:
        """Each group as it finishes."""

    def start_refit(self) -> None: ...

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take one bucket of a refit."""

    def finish_refit(self, policy_version: int) -> None:
        """Raise unless every tensor has arrived."""
