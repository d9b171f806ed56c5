"""Where the policy's ranks and the generator's replicas run: each one's node, GPU and cores."""

import os
import tempfile
from pathlib import Path

from huggingface_hub import get_token

from nemo_rl.errors import UserError
from nemo_rl.generation.backends import REPLICA_NAME
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.ray.cluster import Node
from nemo_rl.runtime.ray.group import ActorGroup, Placement
from nemo_rl.runtime.ray.host import sees

CPU_SETTINGS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads slow a step severalfold once anything else wants a core
    "GOMP_SPINCOUNT": "10000",  # but a short spin bridges the gap between two small operations
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors, which are allocated anew in every step
    # oneDNN keeps code for each shape, and packs seldom repeat one. At their default sizes, its cache and torch's
    # take 700 MiB or more.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}
# A cluster's workers do not inherit the driver's environment.
_PASSED_ON = ("HF_ENDPOINT", "HF_HUB_OFFLINE", "WANDB_API_KEY", "OMP_NUM_THREADS", *CPU_SETTINGS)


def on_this_machine(nodes: list[Node]) -> bool:
    """Ranks then meet through a file. torch's TCP store would listen on every interface, and query DNS."""
    return all(node.address == "127.0.0.1" for node in nodes)


def check_shared(folder: Path, policy: ActorGroup) -> None:
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".probe.") as probe:
        name = Path(probe.name).name
        seen = policy.gather({r: policy.submit(r, sees, str(folder), name) for r in range(policy.size)}, "start")
    if not all(seen):
        raise UserError(
            f"Node {policy.placements[seen.index(False)].node.address} does not see the driver's {folder}. Set "
            "logger.log_dir or checkpointing.checkpoint_dir to a folder that all nodes share."
        )


def place_policy(shape: ClusterLayout, nodes: list[Node]) -> list[Placement]:
    # All of the policy's GPUs on a node stay visible, which NCCL needs for direct transfers between them.
    return [
        _place(node, node.gpus[:count], local, count, LOCAL_WORLD_SIZE=str(count))
        for node, count in zip(nodes, shape.policy, strict=True)
        for local in range(count)
    ]


def place_generator(shape: ClusterLayout, nodes: list[Node]) -> list[Placement]:
    size = shape.replica_size
    # vLLM loads with the threads that it is given, and then drops to one, unless it takes the number for the user's.
    ours = {"VLLM_OMP_NUM_THREADS_SET_BY_VLLM": "1"} if shape.on_gpus and not os.environ.get("OMP_NUM_THREADS") else {}
    # Where a replica spans nodes, these are the ranks that it has on one.
    widths = [min(size, count) for count in shape.generator]
    return [
        _place(node, node.gpus[-count:][first : first + width], local, count, **ours)
        for node, count, width in zip(nodes, shape.generator, widths, strict=True)
        for first in range(0, count, width or 1)
        for local in range(width)
    ]


def _place(node: Node, gpus: list[str], local_rank: int, neighbours: int, **variables: str) -> Placement:
    environment = {
        **variables,
        **CPU_SETTINGS,
        "OMP_NUM_THREADS": str(max(1, node.cores // neighbours)),
        **{name: os.environ[name] for name in _PASSED_ON if os.environ.get(name)},
        **({"HF_TOKEN": token} if (token := get_token()) else {}),  # from the environment or a login
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        "LOCAL_RANK": str(local_rank),
        REPLICA_NAME: "_".join([str(node.index), *gpus[:1]]),
        "VLLM_HOST_IP": node.address,  # or vLLM would find it by connecting a socket to 8.8.8.8
    }
    return Placement(node, environment)
