"""How many processes of the policy and the generator run on each node."""

from collections.abc import Sequence
from dataclasses import dataclass

from nemo_rl.errors import UserError
from nemo_rl.generation.config import GenerationConfig
from nemo_rl.runtime.config import ClusterConfig

_RESOURCES = "policy.generation.colocated.resources"


@dataclass(frozen=True)
class ClusterLayout:
    """With GPUs, each process has one."""

    on_gpus: bool
    policy: tuple[int, ...]
    generator: tuple[int, ...]
    replica_size: int = 1
    colocated: bool = True  # whether the generator's GPUs are the policy's

    @property
    def ranks(self) -> int:
        return sum(self.policy)

    @property
    def gpus(self) -> list[int]:
        """On each node."""
        counts = zip(self.policy, self.generator, strict=True)
        return [(max(both) if self.colocated else sum(both)) * self.on_gpus for both in counts]

    def __str__(self) -> str:
        ranks, nodes = self.ranks, len(self.policy) - self.policy.count(0)
        text = f"{ranks} {'GPU' if self.on_gpus else 'CPU'} rank{'s' * (ranks > 1)}"
        text += f" on {nodes} nodes" if nodes > 1 else ""
        return text if self.colocated else f"{text} and {sum(self.generator)} more for the generator"


def plan_layout(
    config: ClusterConfig, node_gpus: Sequence[int], fewest_ranks: int = 1, generation: GenerationConfig | None = None
) -> ClusterLayout:
    """`node_gpus` is what each node of the cluster has."""
    nodes, gpus = config.num_nodes, _gpus_per_node(config, node_gpus)
    size = generation.vllm_cfg.tensor_parallel_size if generation else 1
    colocated = generation is None or generation.colocated.enabled
    # Without GPUs, the policy and a replica each use all of a node's cores in turn.
    policy, generator = [gpus or 1] * nodes, [(gpus or size) if generation else 0] * nodes
    if generation and not colocated:
        policy, generator = _divide(generation, nodes, gpus)
    if not gpus:
        ranks = config.cpu_ranks(sum(policy), fewest_ranks)
        if ranks % sum(policy):
            raise UserError(f"cluster.cpu_workers={ranks} must be a multiple of the policy's {sum(policy)} nodes.")
        policy = [ranks // sum(policy) * used for used in policy]
    if sum(generator) % size or (generator[-1] % size and size % generator[-1]):
        raise UserError(
            f"policy.generation.vllm_cfg.tensor_parallel_size={size} must divide the generator's {generator[-1]} "
            f"GPUs on a node, or take whole nodes and divide its {sum(generator)} in all."
        )
    return ClusterLayout(gpus > 0, tuple(policy), tuple(generator), size, colocated)


def _gpus_per_node(config: ClusterConfig, node_gpus: Sequence[int]) -> int:
    nodes = config.num_nodes
    if nodes > len(node_gpus):
        raise UserError(
            f"cluster.num_nodes={nodes}, but {len(node_gpus)} are available. Lower it, or set RAY_ADDRESS to "
            "a cluster with enough nodes."
        )
    available = sorted(node_gpus, reverse=True)[nodes - 1]
    gpus = available if config.gpus_per_node is None else config.gpus_per_node
    if gpus > available:
        raise UserError(
            f"cluster.gpus_per_node={gpus}, but only {available} GPUs are available on "
            f"{'the node' if nodes == 1 else f'each of {nodes} nodes'}. Lower it or leave it unset."
        )
    if gpus and config.cpu_workers:
        raise UserError(
            "cluster.cpu_workers would be ignored, because this run has GPUs. Remove it, or set "
            "cluster.gpus_per_node=0."
        )
    return gpus


def _divide(generation: GenerationConfig, nodes: int, gpus: int) -> tuple[list[int], list[int]]:
    """The generator takes the last GPUs of the last nodes. Without GPUs, the policy has 1 where it runs."""
    wanted, size = generation.colocated.resources, generation.vllm_cfg.tensor_parallel_size
    own_nodes = wanted.num_nodes or nodes
    own_gpus = wanted.gpus_per_node or (gpus if own_nodes < nodes else -(-gpus // 2))
    if own_nodes > nodes or own_gpus > gpus or (gpus and own_nodes * own_gpus == nodes * gpus):
        raise UserError(
            f"The generator would take {own_gpus} GPUs on each of {own_nodes} nodes, but the run has {gpus} on each "
            f"of {nodes}, and the policy needs some. Change {_RESOURCES}, or set colocated.enabled=true."
        )
    left = gpus - own_gpus if gpus else int(own_nodes == nodes)
    others = nodes - own_nodes
    return [gpus or 1] * others + [left] * own_nodes, [0] * others + [own_gpus or size] * own_nodes
