"""Starting the ranks of the policy and of a teacher, and the generator's replicas."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nemo_rl.generation.backends import EngineSpec
from nemo_rl.generation.sampler import Sampler
from nemo_rl.generation.weight_sync.sync import WeightSync, connect_weight_sync
from nemo_rl.policy.backends import WorkerSpec
from nemo_rl.policy.roles import naming_the_teacher
from nemo_rl.runtime.config import ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.local import LocalGroup
from nemo_rl.runtime.protocol import WorkerGroup
from nemo_rl.runtime.start import open_runtime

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
    with open_runtime(config, shape) as runtime, ExitStack() as stack:
        policy = runtime.start_model("policy", worker, build=False) if worker else None
        engines = runtime.start_engines("policy", engine) if engine else LocalGroup(None)
        if policy and shared:
            runtime.check_shared_folder(shared, policy)
        sync = connect_weight_sync(
            policy if engine else None, engines, engine or NO_ENGINE, config.max_restarts, report
        )
        if sync.shares_gpus:  # vLLM measures the free memory as it starts, so nothing else may be starting there
            engines.wait_until_built()
            engines.call("sleep")
        teachers = None
        if teacher:
            with naming_the_teacher():
                teachers = runtime.start_model("teacher", teacher)
                teachers.wait_until_built()
        if policy:
            policy.build()
            policy.wait_until_built()
        engines.wait_until_built()
        sampler = Sampler(engines, shape.replica_size, sync.recover, engine.in_flight if engine else None)
        stack.enter_context(closing(sampler))
        stack.enter_context(closing(engines))  # first, so that the sampler's calls end
        yield Workers(policy or LocalGroup(None), sampler, sync, teachers)
