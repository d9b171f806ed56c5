"""Starting the policy's ranks and the generator's replicas, each with its GPU and its cores."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import get_token

from nemo_rl.base.workers import WorkerGroup
from nemo_rl.distributed.cluster import Node, cluster_address, reserve
from nemo_rl.distributed.config import ClusterConfig
from nemo_rl.distributed.group import ActorGroup, Role, Seat
from nemo_rl.distributed.host import sees
from nemo_rl.distributed.shape import Shape
from nemo_rl.distributed.turns import Turns
from nemo_rl.errors import UserError
from nemo_rl.generation.backends import REPLICA_NAME, EngineSpec
from nemo_rl.generation.driver import Generator
from nemo_rl.policy.backends import WorkerSpec

CPU_SETTINGS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads slow a step severalfold once anything else wants a core
    "GOMP_SPINCOUNT": "10000",  # but a short spin bridges the gap between two small operations
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors, which are allocated anew in every step
}
# A cluster's workers do not inherit the driver's environment.
_PASSED_ON = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "WANDB_API_KEY", "OMP_NUM_THREADS", *CPU_SETTINGS)


@dataclass(frozen=True)
class Workers:
    policy: WorkerGroup
    generator: Generator
    refit: Callable[[int], None]  # readies the generator, with the policy's weights under this version
    reclaim: Callable[[], None]  # readies the policy


@contextmanager
def start_workers(
    shape: Shape,
    worker: WorkerSpec | None,
    engine: EngineSpec | None,
    config: ClusterConfig,
    report: Callable[[str], None] = print,
    shared: Path | None = None,
) -> Iterator[Workers]:
    """`report` is told when the generator is replaced. `shared` is a folder that all of the policy must see."""
    with ExitStack() as stack:
        nodes = stack.enter_context(reserve(shape, config.start_timeout_seconds))
        scratch = stack.enter_context(tempfile.TemporaryDirectory()) if _on_this_machine(nodes) else None

        def group(name: str, spec: WorkerSpec | EngineSpec | None, team_size: int, seats: list[Seat]) -> ActorGroup:
            role = Role(name, spec.make, team_size, spec.memory_advice) if spec else Role(name, object, 1, "")
            return stack.enter_context(closing(ActorGroup(role, seats if spec else [], config, scratch)))

        policy = group("policy", worker, shape.ranks, _policy_seats(shape, nodes))
        engines = group("generator", engine, shape.replica_size, _generator_seats(shape, nodes))
        if shared and cluster_address():
            _check_shared(shared, policy)
        turns = Turns(policy, engines, engine, config.max_restarts, report)
        turns.start()
        yield Workers(policy, Generator(engines, shape.replica_size, turns.recover), turns.refit, turns.reclaim)


def _on_this_machine(nodes: list[Node]) -> bool:
    """Ranks then meet through a file. torch's TCP store would listen on every interface, and query DNS."""
    return all(node.address == "127.0.0.1" for node in nodes)


def _check_shared(folder: Path, policy: ActorGroup) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe.") as probe:
        name = Path(probe.name).name
        seen = policy.gather({r: policy.submit(r, sees, str(folder), name) for r in range(policy.size)}, "start")
    if not all(seen):
        raise UserError(
            f"Node {policy.seats[seen.index(False)].node.address} does not see the driver's {folder}. Set "
            "logger.log_dir or checkpointing.checkpoint_dir to a folder that all nodes share."
        )


def _policy_seats(shape: Shape, nodes: list[Node]) -> list[Seat]:
    # All of the team's GPUs on a node stay visible, which NCCL needs for direct transfers between them.
    return [
        _seat(node, node.gpus[:count], local, count)
        for node, count in zip(nodes, shape.policy, strict=True)
        for local in range(count)
    ]


def _generator_seats(shape: Shape, nodes: list[Node]) -> list[Seat]:
    size = shape.replica_size
    return [
        _seat(node, node.gpus[-count:][first : first + size], local, count)
        for node, count in zip(nodes, shape.generator, strict=True)
        for first in range(0, count, size)
        for local in range(size)
    ]


def _seat(node: Node, gpus: list[str], local_rank: int, neighbours: int) -> Seat:
    environment = {
        **CPU_SETTINGS,
        "OMP_NUM_THREADS": str(max(1, node.cores // neighbours)),
        **{name: os.environ[name] for name in _PASSED_ON if os.environ.get(name)},
        **({"HF_TOKEN": token} if (token := get_token()) else {}),  # from the environment or a login
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "LOCAL_RANK": str(local_rank),
        REPLICA_NAME: "_".join([str(node.index), *gpus[:1]]),
        "VLLM_HOST_IP": node.address,  # or vLLM would find it by connecting a socket to 8.8.8.8
    }
    return Seat(node, environment)
