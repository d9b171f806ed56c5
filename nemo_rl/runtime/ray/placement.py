"""Assigning each rank of a model or a generator to a node, a GPU and a share of the node's cores.

Actors take no GPUs from Ray, because several may share one. A rank learns its GPU from its environment variables.
"""

import os
from contextlib import suppress
from dataclasses import dataclass

from huggingface_hub import get_token
from ray.util.placement_group import PlacementGroup

from nemo_rl.runtime import config
from nemo_rl.runtime.layout import ClusterLayout

# A cluster's workers do not inherit the driver's environment, so these variables are copied if they are set.
_FORWARDED_VARIABLES = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "WANDB_API_KEY", "OMP_NUM_THREADS", *config.CPU_SETTINGS)


@dataclass(frozen=True)
class Node:
    """A node that is reserved for the run."""

    reservation: PlacementGroup  # the run's placement group, with one bundle for each node
    index: int  # of this node's bundle
    id: str
    address: str
    cores: int
    gpus: list[str]  # the ids of the reserved GPUs


@dataclass(frozen=True)
class Placement:
    """Where one rank runs, and the environment variables that its process gets."""

    node: Node
    environment: dict[str, str]


def place_policy(layout: ClusterLayout, nodes: list[Node]) -> list[Placement]:
    """The placement of each rank of a model, in rank order. Models take the first GPUs of each node."""
    placements = []
    for node, ranks_on_node in zip(nodes, layout.policy, strict=True):
        # Each rank sees all of the policy's GPUs on its node, which NCCL needs for direct transfers between them.
        visible_gpus = node.gpus[:ranks_on_node]
        for local_rank in range(ranks_on_node):
            environment = _environment(node, visible_gpus, local_rank, ranks_on_node)
            environment["LOCAL_WORLD_SIZE"] = str(ranks_on_node)
            placements.append(Placement(node, environment))
    return placements


def place_generator(layout: ClusterLayout, nodes: list[Node]) -> list[Placement]:
    """The placement of each rank of a generator, replica by replica. Generators take the last GPUs of each node."""
    placements = []
    for node, ranks_on_node in zip(nodes, layout.generator, strict=True):
        generator_gpus = node.gpus[-ranks_on_node:]
        replica_ranks_on_node = min(layout.replica_size, ranks_on_node)  # a large replica spans nodes
        for index in range(ranks_on_node):
            local_rank = index % replica_ranks_on_node
            first_gpu = index - local_rank
            visible_gpus = generator_gpus[first_gpu : first_gpu + replica_ranks_on_node]
            environment = _environment(node, visible_gpus, local_rank, ranks_on_node)
            if layout.on_gpus and not os.environ.get("OMP_NUM_THREADS"):
                # vLLM loads with OMP_NUM_THREADS threads and then drops to one, unless it thinks that the user set it.
                environment["VLLM_OMP_NUM_THREADS_SET_BY_VLLM"] = "1"
            placements.append(Placement(node, environment))
    return placements


def _environment(node: Node, visible_gpus: list[str], local_rank: int, ranks_on_node: int) -> dict[str, str]:
    environment = dict(config.CPU_SETTINGS)
    environment["OMP_NUM_THREADS"] = str(max(1, node.cores // ranks_on_node))
    for name in _FORWARDED_VARIABLES:
        if os.environ.get(name):
            environment[name] = os.environ[name]
    environment |= hub_login()
    environment["CUDA_VISIBLE_DEVICES"] = ",".join(visible_gpus)
    environment["LOCAL_RANK"] = str(local_rank)
    environment[config.REPLICA_NAME] = "_".join([str(node.index), *visible_gpus[:1]])
    environment["VLLM_HOST_IP"] = node.address  # or vLLM would find it by connecting a socket to 8.8.8.8
    return environment


def hub_login() -> dict[str, str]:
    """The variable that gives another node the driver's hub token, if it has one from its environment or a login."""
    with suppress(OSError):  # a login's file that cannot be read is no login
        if token := get_token():
            return {"HF_TOKEN": token}
    return {}
