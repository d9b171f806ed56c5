"""The driver's handle on the replicas of an engine."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from nemo_rl.base.workers import WorkerGroup
from nemo_rl.errors import WorkerLost
from nemo_rl.generation.protocol import Group, Request
from nemo_rl.nn.sampling import Sampling


@dataclass(frozen=True)
class Generator:
    engines: WorkerGroup
    replica_size: int = 1  # ranks that get the same requests; the first of them answers
    recover: Callable[[WorkerLost], None] | None = None  # replaces and refits the engines, or raises

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> Iterator[Group]:
        """Each group as it finishes. A prompt's samples stay on one replica, which computes the prompt once."""
        waiting = dict(enumerate(requests))
        while waiting:
            dealt = deal(waiting, self.engines.size // self.replica_size)
            shares = [[requests[index] for index in own] for own in dealt for _ in range(self.replica_size)]
            try:
                for rank, (position, completions) in self.engines.stream("generate", shares, sampling):
                    index = dealt[rank // self.replica_size][position]
                    del waiting[index]
                    yield index, completions
            except WorkerLost as lost:
                if self.recover is None:
                    raise
                self.recover(lost)


def deal(requests: Mapping[int, Request], replicas: int) -> list[list[int]]:
    """The costliest request first, each to the replica that has the fewest tokens to compute so far."""
    costs = {index: len(r.prompt) + r.samples * r.max_new_tokens for index, r in requests.items()}
    dealt: list[list[int]] = [[] for _ in range(replicas)]
    loads = [0] * replicas
    for index in sorted(costs, key=lambda index: -costs[index]):
        replica = loads.index(min(loads))
        dealt[replica].append(index)
        loads[replica] += costs[index]
    return dealt
