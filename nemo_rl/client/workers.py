"""Starting the ranks of the policy and of a teacher, and the generator's replicas."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.base.streams import warn
from nemo_rl.generation.backends import EngineSpec
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.weight_sync.sync import WeightSync
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.roles import naming_the_teacher
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.protocol import WorkerGroup
from nemo_rl.runtime.ray import placement, shared_memory
from nemo_rl.runtime.ray.cluster import cluster_address, reserve
from nemo_rl.runtime.ray.group import ActorGroup, Placement, Role

NO_ENGINE = EngineSpec(object, "")  # type: ignore[arg-type]


@dataclass(frozen=True)
class Workers:
    policy: WorkerGroup
    sampler: Sampler
    sync: WeightSync
    teacher: WorkerGroup | None = None


@contextmanager
def start_workers(
    shape: ClusterLayout,
    worker: WorkerSpec | None,
    engine: EngineSpec | None,
    config: ClusterConfig,
    report: Callable[[str], None] = print,
    shared: Path | None = None,
    teacher: WorkerSpec | None = None,
) -> Iterator[Workers]:
    """`report` is told when the generator is replaced. `shared` is a folder that all of the policy must see."""
    with ExitStack() as stack:
        is_embedded = cluster_address() is None
        nodes = stack.enter_context(reserve(shape, config))
        for fault in {shared_memory.fault(node.shared_bytes, node.store_bytes) for node in nodes} - {None}:
            warn(str(fault))
        scratch = stack.enter_context(tempfile.TemporaryDirectory()) if placement.on_this_machine(nodes) else None
        calls = stack.enter_context(ExitStack())  # they end with their actors, and must before Ray does

        def group(
            name: str, spec: WorkerSpec | EngineSpec | None, size: int, places: Sequence[Placement]
        ) -> ActorGroup:
            role = Role(name, spec.make, size, spec.memory_advice) if spec else Role(name, object, 1, "")
            return stack.enter_context(closing(ActorGroup(role, places if spec else [], config, scratch)))

        policy = group("policy", worker, shape.ranks, placement.place_policy(shape, nodes))
        engines = group("generator", engine, shape.replica_size, placement.place_generator(shape, nodes))
        if shared and not is_embedded:
            placement.check_shared(shared, policy)
        sync = WeightSync(policy, engines, engine or NO_ENGINE, config.max_restarts, report)
        building = engines.build()
        if sync.shares_gpus:  # vLLM measures the free memory as it starts, so nothing else may be starting there
            engines.await_built(building)
            engines.call("sleep")
        teachers = group("teacher", teacher, shape.ranks, policy.placements) if teacher else None
        if teachers:
            with naming_the_teacher():
                teachers.await_built(teachers.build())
        policy.await_built(policy.build())
        engines.await_built(building)
        sampler = Sampler(engines, shape.replica_size, sync.recover, engine.in_flight if engine else None)
        yield Workers(policy, calls.enter_context(closing(sampler)), sync, teachers)
