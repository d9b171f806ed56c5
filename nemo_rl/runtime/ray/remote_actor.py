"""Running an object on another node of the cluster.

With `env.on_other_nodes`, reward functions and episodes run this way, so that they do not crowd the driver's node.
"""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.compat.hidden_imports import hide_unneeded
from nemo_rl.runtime.config import LONGEST_WAIT

_actor_numbers = count()


@dataclass(frozen=True)
class ClusterNode:
    id: str
    address: str
    cores: int


def living_nodes() -> list[ClusterNode]:
    """The nodes of the cluster that this process has joined. A lost node is listed until Ray has noticed."""
    return [
        ClusterNode(node["NodeID"], node["NodeManagerAddress"], int(node["Resources"].get("CPU", 0)))
        for node in sorted(ray.nodes(), key=lambda node: node["NodeID"])
        if node["Alive"]
    ]


class Holder:
    """The actor that holds the object. Ray names the process and its output after the subclass."""

    def __init__(self, pickled_make: bytes) -> None:
        hide_unneeded()  # before unpickling imports anything
        self._target = pickle.loads(pickled_make)()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._target, method)(*args)


class Reward(Holder):
    pass


class Episodes(Holder):
    pass


class RemoteActor:
    """A handle on the object that `make` builds on `node`. It serves up to `concurrent_calls` calls at once.

    Without a `node`, actors go to the nodes round-robin. The driver's node gets none, unless it is the only node.
    """

    def __init__(
        self,
        make: Callable[[], object],
        node: ClusterNode | None = None,
        holder: type[Holder] = Reward,
        concurrent_calls: int = 1,
    ) -> None:
        # With soft=True, Ray 2.61 often starts the actor on the driver's node, even while the chosen node is idle.
        strategy = NodeAffinitySchedulingStrategy(node.id if node else _next_other_node(), soft=False)
        options = {"num_cpus": 0, "scheduling_strategy": strategy, "max_concurrency": concurrent_calls}
        self._actor: Any = ray.remote(holder).options(**options).remote(pickle.dumps(make))

    def call(self, seconds: float, method: str, *args: Any) -> Any:
        """Call a method of the object. Raises ConnectionError if it is lost, or does not answer within `seconds`."""
        try:
            return ray.get(self._actor.call.remote(method, *args), timeout=min(seconds, LONGEST_WAIT))
        except RayError as error:
            raise ConnectionError(str(error)) from error

    def end(self) -> None:
        """Kill the actor's process."""
        ray.kill(self._actor)


def _next_other_node() -> str:
    driver_node = ray.get_runtime_context().get_node_id()
    candidates = [node.id for node in living_nodes() if node.id != driver_node] or [driver_node]
    return candidates[next(_actor_numbers) % len(candidates)]
