"""Deciding how many policy ranks and generator ranks run on each node.

This is arithmetic on the config, and looks at no hardware. `start.plan_cluster` calls it with the GPUs that it finds,
and `nemo-rl estimate` and `nemo-rl import` call it with the GPUs that the user describes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from nemo_rl.errors import UserError
from nemo_rl.runtime.config import ClusterConfig

if TYPE_CHECKING:
    from nemo_rl.generation.config import GenerationConfig

_GENERATION = "policy.generation"


@dataclass(frozen=True)
class ClusterLayout:
    """The number of worker processes on each node. In a run on GPUs, each process has one GPU."""

    on_gpus: bool
    policy: tuple[int, ...]  # the policy's ranks on each node. Every other model has as many, on the same GPUs
    generator: tuple[int, ...]  # the generator's ranks on each node
    replica_size: int = 1  # the ranks in one replica of the generator: vLLM's tensor-parallel size
    colocated: bool = True  # whether the generator runs on the policy's GPUs
    on_cluster: bool = False  # whether the nodes belong to a Ray cluster that was there before the run

    @property
    def ranks(self) -> int:
        """The policy's world size."""
        return sum(self.policy)

    @property
    def gpus(self) -> list[int]:
        """The number of GPUs that the run needs on each node."""
        if not self.on_gpus:
            return [0] * len(self.policy)
        per_node = zip(self.policy, self.generator, strict=True)
        if self.colocated:
            return [max(policy, generator) for policy, generator in per_node]
        return [policy + generator for policy, generator in per_node]

    def __str__(self) -> str:
        device = "GPU" if self.on_gpus else "CPU"
        noun = "ranks" if self.ranks > 1 else "rank"
        text = f"{self.ranks} {device} {noun}"
        policy_nodes = sum(ranks > 0 for ranks in self.policy)
        if policy_nodes > 1:
            text += f" on {policy_nodes} nodes"
        if not self.colocated:
            text += f" and {sum(self.generator)} more for the generator"
        return text


def generator_name(model_name: str) -> str:
    """Return the name of a model's engines in messages and process names."""
    return "generator" if model_name == "policy" else f"{model_name} generator"


def plan_layout(
    config: ClusterConfig, node_gpus: Sequence[int], fewest_ranks: int = 1, generation: "GenerationConfig | None" = None
) -> ClusterLayout:
    """Divide a cluster between the policy and the generator.

    Args:
        config: The `cluster` section.
        node_gpus: The number of GPUs that each node of the cluster has.
        fewest_ranks: The smallest world size that suits the parallel sizes of all models.
        generation: The `policy.generation` section, or None if the run samples nothing.

    Raises:
        UserError: The cluster, or the chosen runtime, cannot provide what the config asks for.
    """
    if config.runtime == "local":
        node_gpus = [min(gpus, 1) for gpus in node_gpus]  # the local runtime uses only the first GPU
        _check_local(config, any(node_gpus), fewest_ranks, generation)

    nodes = config.num_nodes
    gpus = _gpus_per_node(config, node_gpus)
    replica_size = generation.vllm_cfg.tensor_parallel_size if generation else 1
    colocated = generation is None or generation.colocated.enabled

    # Without GPUs, a node has one replica, which takes turns with the policy on all of the node's cores.
    # The policy's count of 1 is then a placeholder, which is replaced below.
    if generation is None:
        policy = [gpus or 1] * nodes
        generator = [0] * nodes
    elif colocated:
        policy = [gpus or 1] * nodes
        generator = [gpus or replica_size] * nodes
    else:
        policy, generator = _set_generator_apart(generation, nodes, gpus)

    if not gpus:
        policy_nodes = sum(policy)
        ranks = config.cpu_ranks(policy_nodes, fewest_ranks)
        if ranks % policy_nodes:
            raise UserError(f"cluster.cpu_workers={ranks} must be a multiple of the policy's {policy_nodes} nodes.")
        policy = [ranks // policy_nodes if has_policy else 0 for has_policy in policy]

    _check_replicas_fit(generator, replica_size)
    return ClusterLayout(
        on_gpus=gpus > 0,
        policy=tuple(policy),
        generator=tuple(generator),
        replica_size=replica_size,
        colocated=colocated,
    )


def _check_local(
    config: ClusterConfig, has_gpu: bool, fewest_ranks: int, generation: "GenerationConfig | None"
) -> None:
    """Refuse the settings that the local runtime would ignore or cannot honour."""

    def refusal(setting: str, reason: str) -> UserError:
        return UserError(
            f"{setting} does not work with cluster.runtime=local, which {reason}. Change it, or set "
            "cluster.runtime=ray."
        )

    one_rank = "runs one rank, in the calling process"
    for key in ("num_nodes", "gpus_per_node", "cpu_workers"):
        count = getattr(config, key)
        if count is not None and count > 1:
            raise refusal(f"cluster.{key}={count}", one_rank)
    if fewest_ranks > 1:
        raise refusal(f"A layout of {fewest_ranks} ranks (the parallel sizes in dtensor_cfg or megatron_cfg)", one_rank)
    for key in ("reservation_timeout_seconds", "start_timeout_seconds", "call_timeout_seconds"):
        seconds = getattr(config, key)
        if seconds != ClusterConfig.model_fields[key].default:
            raise refusal(f"cluster.{key}={seconds:g}", "sets no deadlines")

    if generation is None:
        return
    vllm = generation.vllm_cfg
    if vllm.tensor_parallel_size > 1:
        raise refusal(f"{_GENERATION}.vllm_cfg.tensor_parallel_size={vllm.tensor_parallel_size}", one_rank)
    if has_gpu and config.gpus_per_node != 0 and not generation.colocated.enabled:
        raise refusal(f"{_GENERATION}.colocated.enabled=false", "has one GPU for the policy and the generator")
    if vllm.refit_transport != "auto":
        raise refusal(
            f"{_GENERATION}.vllm_cfg.refit_transport={vllm.refit_transport}", "hands weights over without a transport"
        )


def _gpus_per_node(config: ClusterConfig, node_gpus: Sequence[int]) -> int:
    """Return how many GPUs the run uses on each node. By default, it is the most that `num_nodes` nodes all have."""
    nodes = config.num_nodes
    if nodes > len(node_gpus):
        raise UserError(
            f"cluster.num_nodes={nodes}, but {len(node_gpus)} are available. Lower it, or set RAY_ADDRESS to "
            "a cluster with enough nodes."
        )
    available = sorted(node_gpus, reverse=True)[nodes - 1]
    gpus = available if config.gpus_per_node is None else config.gpus_per_node
    if gpus > available:
        where = "the node" if nodes == 1 else f"each of {nodes} nodes"
        raise UserError(
            f"cluster.gpus_per_node={gpus}, but only {available} GPUs are available on {where}. Lower it or leave it "
            "unset."
        )
    if gpus and config.cpu_workers:
        raise UserError(
            "cluster.cpu_workers would be ignored, because this run has GPUs. Remove it, or set "
            "cluster.gpus_per_node=0."
        )
    return gpus


def _set_generator_apart(generation: "GenerationConfig", nodes: int, gpus: int) -> tuple[list[int], list[int]]:
    """Give the generator the last GPUs of the last nodes. Returns the policy's and the generator's ranks per node.

    Without GPUs, the policy's count is 1 on each node where it runs.
    """
    resources = generation.colocated.resources
    generator_nodes = resources.num_nodes or nodes
    is_on_every_node = generator_nodes == nodes
    # By default the generator takes whole nodes, or half of each node if it is on all of them.
    default_gpus = gpus if generator_nodes < nodes else math.ceil(gpus / 2)
    generator_gpus = resources.gpus_per_node or default_gpus

    takes_every_gpu = gpus > 0 and is_on_every_node and generator_gpus == gpus
    if generator_nodes > nodes or generator_gpus > gpus or takes_every_gpu:
        raise UserError(
            f"The generator would take {generator_gpus} GPUs on each of {generator_nodes} nodes, but the run has "
            f"{gpus} on each of {nodes}, and the policy needs some. Change {_GENERATION}.colocated.resources, or set "
            "colocated.enabled=true."
        )

    if gpus:
        policy_ranks_beside_generator = gpus - generator_gpus
        generator_ranks = generator_gpus
    else:
        policy_ranks_beside_generator = 1 if is_on_every_node else 0
        generator_ranks = generation.vllm_cfg.tensor_parallel_size
    policy_only_nodes = nodes - generator_nodes
    policy = [gpus or 1] * policy_only_nodes + [policy_ranks_beside_generator] * generator_nodes
    generator = [0] * policy_only_nodes + [generator_ranks] * generator_nodes
    return policy, generator


def _check_replicas_fit(generator: Sequence[int], replica_size: int) -> None:
    """Raise UserError unless each node holds whole replicas, or each replica takes whole nodes."""
    per_node = generator[-1]
    is_aligned_with_nodes = per_node % replica_size == 0 or replica_size % per_node == 0
    if sum(generator) % replica_size or not is_aligned_with_nodes:
        raise UserError(
            f"{_GENERATION}.vllm_cfg.tensor_parallel_size={replica_size} must divide the generator's {per_node} "
            f"GPUs on a node, or take whole nodes and divide its {sum(generator)} in all."
        )
