"""Running an object on another node of the cluster.

With `env.on_other_nodes`, reward functions run this way, so that they do not crowd the driver's node.
"""

from collections.abc import Callable
from itertools import count
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_rl.runtime.config import LONGEST_WAIT

_actor_numbers = count()


class Reward:
    """The actor that holds the object. Ray names the process after this class."""

    def __init__(self, make: Callable[[], object]) -> None:
        self._target = make()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._target, method)(*args)


class RemoteActor:
    """A handle on the object that `make` builds on another node.

    Actors go to the nodes round-robin. The driver's node gets none, unless it is the only node.
    """

    def __init__(self, make: Callable[[], object]) -> None:
        driver_node = ray.get_runtime_context().get_node_id()
        living_nodes = {node["NodeID"] for node in ray.nodes() if node["Alive"]}
        candidates = sorted(living_nodes - {driver_node}) or [driver_node]
        chosen_node = candidates[next(_actor_numbers) % len(candidates)]
        # With soft=True, Ray 2.61 often starts the actor on the driver's node, even while the chosen node is idle.
        strategy = NodeAffinitySchedulingStrategy(chosen_node, soft=False)
        self._actor: Any = ray.remote(Reward).options(num_cpus=0, scheduling_strategy=strategy).remote(make)

    def call(self, seconds: float, method: str, *args: Any) -> Any:
        """Call a method of the object. Raises ConnectionError if it is lost, or does not answer within `seconds`."""
        try:
            return ray.get(self._actor.call.remote(method, *args), timeout=min(seconds, LONGEST_WAIT))
        except RayError as error:
            raise ConnectionError(str(error)) from error

    def end(self) -> None:
        """Kill the actor's process."""
        ray.kill(self._actor)
