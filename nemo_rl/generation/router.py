"""Which replica gets a request."""

from collections import Counter
from collections.abc import Mapping

from nemo_rl.generation.protocol import Request


class Router:
    """A group stays on the replica that has its prefix. A new one goes to the least loaded, the costliest first."""

    def __init__(self, replicas: int) -> None:
        self.replicas = replicas
        self._replica_of: dict[int, int] = {}  # by a group's seed

    def route(self, requests: Mapping[int, Request], loads: Counter[int]) -> dict[int, int]:
        """The replica of each request. Their costs are added to `loads`."""
        costs = Counter[int]()
        for request in requests.values():
            costs[request.seed] += self.cost(request)
        for seed in sorted(costs, key=lambda seed: (seed not in self._replica_of, -costs[seed])):
            loads[self._replica_of.setdefault(seed, min(range(self.replicas), key=loads.__getitem__))] += costs[seed]
        return {number: self._replica_of[request.seed] for number, request in requests.items()}

    def forget(self, seed: int) -> None:
        """That group has ended."""
        self._replica_of.pop(seed, None)

    @staticmethod
    def cost(request: Request) -> int:
        """The most tokens that it can take. A group's prompt is computed once."""
        return request.max_new_tokens + len(request.prompt) * (request.index == 0)
