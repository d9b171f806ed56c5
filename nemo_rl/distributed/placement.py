"""Starting the policy's ranks and the generator's replicas side by side."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from nemo_rl.distributed.cluster import Shape, cluster_address, reserve
from nemo_rl.distributed.group import ActorGroup, Site
from nemo_rl.distributed.refit import refit
from nemo_rl.generation.protocol import Engine
from nemo_rl.policy.process_group import RENDEZVOUS_FILE
from nemo_rl.policy.protocol import PolicyWorker
from nemo_rl.workers import WorkerGroup

_CPU_SETTINGS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads slow a step severalfold once anything else wants a core
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors, which are allocated anew in every step
}


@dataclass(frozen=True)
class Workers:
    policy: WorkerGroup
    engines: WorkerGroup
    refit: Callable[[int], None]  # gives the engines the policy's weights, under this version


@contextmanager
def start_workers(
    shape: Shape, make_worker: Callable[[], PolicyWorker] | None, make_engine: Callable[[], Engine] | None
) -> Iterator[Workers]:
    """Policy and generator take turns, so they share the hardware: each GPU has a rank and a replica,
    and without GPUs each node has one replica that uses all its cores."""
    per_node = shape.ranks_per_node
    replicas = (per_node if shape.on_gpus else 1) if make_engine else 0
    with reserve(shape) as nodes, tempfile.TemporaryDirectory() as scratch:
        # These actors reserve the GPUs, also where there is no worker to build in them.
        policy = ActorGroup("policy", nodes, per_node, gpus_each=int(shape.on_gpus))
        engines = ActorGroup("generator", nodes, replicas, gpus_each=0)
        sites = policy.sites()
        by_node = [sites[start : start + per_node] for start in range(0, len(sites), per_node)]

        meeting = {"MASTER_ADDR": sites[0].address, "MASTER_PORT": str(sites[0].free_port)}
        if cluster_address() is None:
            meeting = {RENDEZVOUS_FILE: os.path.join(scratch, "rendezvous")}
        ranks = [
            {**env, **meeting, "RANK": str(rank), "WORLD_SIZE": str(policy.size)}
            for rank, env in enumerate(_hardware(by_node, per_node))
        ]
        building_policy = policy.build(make_worker, ranks) if make_worker else []
        building_engines = engines.build(make_engine, _hardware(by_node, replicas)) if make_engine else []
        policy.gather(building_policy)
        engines.gather(building_engines)
        yield Workers(policy, engines, partial(refit, policy, engines))


def _hardware(by_node: list[list[Site]], per_node: int) -> list[dict[str, str]]:
    """For each actor of a group, the environment that gives it its GPU and its cores."""
    return [
        {
            **{name: os.environ.get(name, value) for name, value in _CPU_SETTINGS.items()},
            # All of the node's GPUs stay visible, which NCCL needs for direct transfers between them.
            "CUDA_VISIBLE_DEVICES": ",".join(gpu for site in sites for gpu in site.gpus),
            "LOCAL_RANK": str(local),
            "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(1, sites[0].cores // per_node)),
        }
        for sites in by_node
        for local in range(per_node)
    ]
