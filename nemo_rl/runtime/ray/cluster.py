"""The Ray runtime: connecting to Ray, reserving nodes, and starting groups of actors on them.

If RAY_ADDRESS names a cluster, or the caller has joined one, the workers run there. Otherwise `embedded.py` starts a
private Ray on this machine for the length of the run.
"""

import logging
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.base.streams import warn
from nemo_rl.compat import ray_startup
from nemo_rl.errors import UserError, first_line
from nemo_rl.runtime.config import LONGEST_WAIT, ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout, generator_name
from nemo_rl.runtime.protocol import WorkerFactory, WorkerGroup
from nemo_rl.runtime.ray import shared_memory
from nemo_rl.runtime.ray.actor import NodeSurvey, sees_file, survey_node
from nemo_rl.runtime.ray.embedded import embedded_ray
from nemo_rl.runtime.ray.group import ActorGroup, Role, launch_actors
from nemo_rl.runtime.ray.placement import Node, Placement, place_generator, place_policy

if TYPE_CHECKING:
    from nemo_rl.generation.backends import EngineSpec

ray_startup.disable_uv_run_hook()


class RayRuntime:
    """Implements `Runtime`. Each rank of each group gets a new actor."""

    def __init__(
        self,
        config: ClusterConfig,
        layout: ClusterLayout,
        nodes: list[Node],
        is_embedded: bool,
        rendezvous_folder: str | None,
    ) -> None:
        self.layout = layout
        self._config = config
        self._nodes = nodes
        self._is_embedded = is_embedded
        self._rendezvous_folder = rendezvous_folder
        self._groups = ExitStack()
        self._idle_actors: dict[str, list[Any]] = {}  # by the display name of the group that will take them over

    def preload_model(self, name: str, modules: Sequence[str]) -> None:
        """Launch the actors that `start_model(name, ...)` will use, and let them import `modules` meanwhile."""
        self._preload(name, place_policy(self.layout, self._nodes), modules)

    def preload_engines(self, name: str, modules: Sequence[str]) -> None:
        """Launch the actors that `start_engines(name, ...)` will use, and let them import `modules` meanwhile."""
        self._preload(generator_name(name), place_generator(self.layout, self._nodes), modules)

    def start_model(self, name: str, spec: WorkerFactory, build: bool = True) -> ActorGroup:
        role = Role(
            name=name, display_name=name, make=spec.make, world_size=self.layout.ranks, memory_advice=spec.memory_advice
        )
        return self._start(role, place_policy(self.layout, self._nodes), build)

    def start_engines(self, name: str, spec: "EngineSpec") -> ActorGroup:
        if not any(self.layout.generator):
            raise ValueError("the layout has no generator: give plan_cluster a generation config")
        role = Role(
            name="generator",
            display_name=generator_name(name),
            make=spec.make,
            world_size=self.layout.replica_size,
            memory_advice=spec.memory_advice,
        )
        return self._start(role, place_generator(self.layout, self._nodes), build=True)

    def check_shared_folder(self, folder: Path, group: WorkerGroup) -> None:
        if self._is_embedded:
            return
        assert isinstance(group, ActorGroup)
        with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe.") as probe:
            sees_probe = group.apply(sees_file, str(folder), Path(probe.name).name, action="start")
        if not all(sees_probe):
            node = group.placements[sees_probe.index(False)].node
            raise UserError(
                f"Node {node.address} does not see the driver's {folder}. Set logger.log_dir or "
                "checkpointing.checkpoint_dir to a folder that all nodes share."
            )

    def close(self) -> None:
        self._groups.close()
        while self._idle_actors:
            _, actors = self._idle_actors.popitem()
            for actor in actors:
                ray.kill(actor)

    def _preload(self, display_name: str, placements: list[Placement], modules: Sequence[str]) -> None:
        self._idle_actors[display_name] = launch_actors(display_name, placements)
        for actor in self._idle_actors[display_name]:
            actor.preload.remote(modules)  # nothing waits for this: an import that fails will fail `build` too

    def _start(self, role: Role, placements: list[Placement], build: bool) -> ActorGroup:
        actors = self._idle_actors.pop(role.display_name, None)
        group = ActorGroup(role, placements, self._config, self._rendezvous_folder, actors)
        self._groups.callback(group.close)
        if build:
            group.build()
        return group


@contextmanager
def open_ray_runtime(config: ClusterConfig, layout: ClusterLayout) -> Iterator[RayRuntime]:
    """Start or join Ray, and reserve the nodes of `layout`. The reservation and its actors end with the block.

    Raises:
        UserError: Ray does not start or answer, or the nodes are not free in time.
    """
    with ExitStack() as stack:
        is_embedded = cluster_address() is None
        if is_embedded:
            # No other job can hold a private Ray's resources, so a late reservation is only a slow start.
            timeout_seconds = min(config.start_timeout_seconds, LONGEST_WAIT)
            stack.enter_context(embedded_ray(layout.gpus[0], timeout_seconds))
        else:
            timeout_seconds = min(config.reservation_timeout_seconds, LONGEST_WAIT)
            _join_cluster()
        nodes = stack.enter_context(_reserved_nodes(layout, timeout_seconds, is_embedded))

        # On one machine, ranks meet through a file. torch's TCP store would listen on every interface, and query DNS.
        rendezvous_folder = stack.enter_context(tempfile.TemporaryDirectory()) if on_this_machine(nodes) else None
        yield stack.enter_context(closing(RayRuntime(config, layout, nodes, is_embedded, rendezvous_folder)))


def cluster_address() -> str | None:
    """The address of the cluster that RAY_ADDRESS names or that this process has joined. None if there is neither."""
    address = os.environ.get("RAY_ADDRESS")
    if address not in (None, "", "local"):
        return address
    return ray.get_runtime_context().gcs_address if ray.is_initialized() else None


def gpus_of_cluster_nodes() -> list[int]:
    """Join the cluster, and return the number of GPUs on each of its living nodes."""
    _join_cluster()
    return [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]


def on_this_machine(nodes: list[Node]) -> bool:
    """Whether all nodes are on loopback, as the node of an embedded Ray is."""
    return all(node.address == "127.0.0.1" for node in nodes)


def _join_cluster() -> None:
    """Connect to the cluster, unless already connected. The connection stays open, even across the runs of a sweep."""
    if ray.is_initialized():
        return
    try:
        with ray_startup.keeping_signal_handlers():
            ray.init(address=cluster_address(), logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={cluster_address()} ({first_line(error)}). "
            "Correct the address, or unset it to run on this machine alone."
        ) from error


@contextmanager
def _reserved_nodes(layout: ClusterLayout, timeout_seconds: float, is_embedded: bool) -> Iterator[list[Node]]:
    """Hold a placement group with one bundle for each node of the layout. Warns if a node lacks shared memory."""
    bundles = [{"CPU": 1.0, "GPU": float(gpus)} for gpus in layout.gpus]
    reservation = placement_group(bundles, "STRICT_SPREAD")
    try:
        if is_embedded and not layout.on_gpus:
            surveys = [survey_node()]  # the only node is this one, and a task would need a process of its own
        else:
            surveys = _survey_nodes(reservation, layout, timeout_seconds)
        resources_by_node = {node["NodeID"]: node["Resources"] for node in ray.nodes()}
        nodes = []
        faults = set()
        for index, survey in enumerate(surveys):
            resources = resources_by_node[survey.node_id]
            cores = int(resources.get("CPU", 1))
            nodes.append(Node(reservation, index, survey.node_id, survey.address, cores, survey.gpus))
            fault = shared_memory.fault(survey.shared_memory_bytes, int(resources.get("object_store_memory", 0)))
            if fault:
                faults.add(fault)
        for fault in faults:
            warn(fault)
        yield nodes
    finally:
        remove_placement_group(reservation)


def _survey_nodes(reservation: Any, layout: ClusterLayout, timeout_seconds: float) -> list[NodeSurvey]:
    """Run a task in each bundle, which waits for the reservation and learns which GPUs the bundle holds."""
    survey_task: Any = ray.remote(survey_node)
    tasks = []
    for index, gpus in enumerate(layout.gpus):
        strategy = PlacementGroupSchedulingStrategy(reservation, index)
        tasks.append(survey_task.options(num_gpus=gpus, scheduling_strategy=strategy).remote())
    _, unfinished = ray.wait(tasks, num_returns=len(tasks), timeout=timeout_seconds)
    if unfinished:
        free = ray.available_resources()
        raise UserError(
            f"The run needs {sum(layout.gpus)} GPUs and a CPU on each of {len(tasks)} nodes, but after "
            f"{timeout_seconds:g} s only {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are "
            "available. Wait for other jobs, ask for less, or raise cluster.reservation_timeout_seconds."
        )
    return ray.get(tasks)
