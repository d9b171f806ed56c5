"""What a generation engine does, and the driver's handle on a group of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from nemo_rl.nn.sampling import Sampling
from nemo_rl.workers import WorkerGroup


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
    truncated: bool
    policy_version: int


class Engine(Protocol):
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]: ...

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Take one bucket of a refit."""

    def finish_refit(self, policy_version: int) -> None:
        """Raise unless every tensor has arrived."""


@dataclass(frozen=True)
class Generator:
    """Spreads requests over replicas of an engine. A prompt's samples stay on one."""

    engines: WorkerGroup

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        size = self.engines.size
        results = self.engines.scatter("generate", [requests[rank::size] for rank in range(size)], sampling)
        return [results[index % size][index // size] for index in range(len(requests))]
