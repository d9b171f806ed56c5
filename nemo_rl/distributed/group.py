"""Plain worker objects as a group of Ray actors."""

import os
import pickle
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.errors import UserError, first_line
from nemo_rl.imports import hide_torchao


@dataclass(frozen=True)
class Site:
    """Where an actor landed."""

    address: str
    free_port: int
    cores: int
    gpus: list[str]


class _Host:
    """The actor. It imports torch only with its worker, after its environment is set."""

    def __init__(self) -> None:
        self.worker: Any = None
        self.state: dict[str, Any] = {}

    def site(self) -> Site:
        address = ray.util.get_node_ip_address()
        with socket.socket() as probe:
            probe.bind((address, 0))
            port = probe.getsockname()[1]
        node = next(n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id())
        return Site(address, port, int(node["Resources"].get("CPU", 1)), list(map(str, ray.get_gpu_ids())))

    def build(self, environment: dict[str, str], factory: bytes) -> None:
        os.environ.update(environment)
        hide_torchao()
        self.worker = pickle.loads(factory)()

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self.worker, method)(*args)

    def apply(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.worker, self.state, *args)


class ActorGroup:
    """Implements `WorkerGroup`."""

    def __init__(self, role: str, nodes: PlacementGroup, per_node: int, gpus_each: int) -> None:
        self.role = role
        self._actors: list[Any] = [
            ray.remote(_Host)
            .options(
                num_cpus=0,
                num_gpus=gpus_each,
                scheduling_strategy=PlacementGroupSchedulingStrategy(nodes, placement_group_bundle_index=node),
            )
            .remote()
            for node in range(nodes.bundle_count)
            for _ in range(per_node)
        ]

    @property
    def size(self) -> int:
        return len(self._actors)

    def sites(self) -> list[Site]:
        return self.gather([actor.site.remote() for actor in self._actors])

    def build(self, factory: Callable[[], object], environments: Sequence[dict[str, str]]) -> list[Any]:
        """Start to build the workers. `gather` the result to wait for them."""
        pickled = pickle.dumps(factory)
        return [actor.build.remote(env, pickled) for actor, env in zip(self._actors, environments, strict=True)]

    def call(self, method: str, *args: Any) -> list[Any]:
        return self.gather([actor.call.remote(method, *args) for actor in self._actors])

    def scatter(self, method: str, shares: Sequence[Any], *args: Any) -> list[Any]:
        pairs = zip(self._actors, shares, strict=True)
        return self.gather([actor.call.remote(method, share, *args) for actor, share in pairs])

    def submit(self, rank: int, function: Callable[..., Any], *args: Any, num_returns: int = 1) -> Any:
        """Start `function(worker, state, *args)` in one actor. `state` is a dict that the actor keeps."""
        return self._actors[rank].apply.options(num_returns=num_returns).remote(function, *args)

    def gather(self, references: list[Any]) -> list[Any]:
        """The ranks' results. The first failure ends the wait: the others may be waiting for that rank."""
        results, pending = {}, references
        while pending:
            (done,), pending = ray.wait(pending)
            try:
                results[done] = ray.get(done)
            except RayTaskError as error:
                if isinstance(error.cause, UserError):
                    raise error.cause from None
                error.add_note(f"Raised in {self.role} rank {references.index(done)}.")
                raise
            except RayActorError as error:
                raise UserError(
                    f"{self.role.capitalize()} rank {references.index(done)} died ({first_line(error)}). "
                    "The usual cause is lack of memory: lower train_mb_tokens or policy.generation.batch_size."
                ) from error
        return [results[reference] for reference in references]
