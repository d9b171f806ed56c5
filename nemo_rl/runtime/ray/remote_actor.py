"""An object on another node of the cluster, for work that would crowd the driver's."""

from collections.abc import Callable
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.runtime.config import LONGEST_WAIT

_turns = count()


class Reward:  # Ray names the process after it
    def __init__(self, make: Callable[[], object]) -> None:
        self._own = make()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._own, method)(*args)


class RemoteActor:
    """The nodes take turns. The driver's has none, unless it is the only one."""

    def __init__(self, make: Callable[[], object]) -> None:
        own = ray.get_runtime_context().get_node_id()
        nodes = sorted(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != own) or [own]
        strategy = NodeAffinitySchedulingStrategy(nodes[next(_turns) % len(nodes)], soft=True)
        self._actor: Any = ray.remote(Reward).options(num_cpus=0, scheduling_strategy=strategy).remote(make)

    def call(self, seconds: float, method: str, *args: Any) -> Any:
        """Raises ConnectionError if the object is lost, or does not answer within so long."""
        try:
            return ray.get(self._actor.call.remote(method, *args), timeout=min(seconds, LONGEST_WAIT))
        except RayError as error:
            raise ConnectionError(str(error)) from error

    def end(self) -> None:
        ray.kill(self._actor)
