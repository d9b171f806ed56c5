"""Connecting to Ray, and reserving nodes for the workers."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import ray
import torch
from ray._private import ray_constants
from ray.util.placement_group import PlacementGroup, placement_group

from nemo_rl.distributed.config import ClusterConfig
from nemo_rl.distributed.embedded import start_embedded
from nemo_rl.errors import UserError, first_line

RESERVATION_SECONDS = 120


@dataclass(frozen=True)
class Shape:
    """How many policy ranks run where."""

    nodes: int
    ranks_per_node: int
    on_gpus: bool

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node

    def __str__(self) -> str:
        ranks = self.ranks
        where = f"{'GPU' if self.on_gpus else 'CPU'} rank{'s' * (ranks > 1)}"
        return f"{ranks} {where}" + (f" on {self.nodes} nodes" if self.nodes > 1 else "")


def find_shape(config: ClusterConfig, fewest_ranks: int = 1) -> Shape:
    """Check the config against the machine, or the cluster that RAY_ADDRESS names. Starts nothing."""
    if cluster_address() is None:
        return _shape(config, [torch.cuda.device_count()], fewest_ranks)
    with _joined():
        gpus = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    return _shape(config, gpus, fewest_ranks)


@contextmanager
def reserve(shape: Shape) -> Iterator[PlacementGroup]:
    """One bundle per node. The actors and the reservation end with the block."""
    gpus = shape.ranks_per_node * shape.on_gpus
    with _embedded(gpus) if cluster_address() is None else _joined():
        bundles = [{"CPU": 1.0, "GPU": float(gpus)} for _ in range(shape.nodes)]
        nodes = placement_group(bundles, strategy="STRICT_SPREAD")
        if not nodes.wait(RESERVATION_SECONDS):
            free = ray.available_resources()
            raise UserError(
                f"The cluster did not free {shape} within {RESERVATION_SECONDS} s: {free.get('GPU', 0):g} GPUs "
                f"and {free.get('CPU', 0):g} CPUs are available. Wait for other jobs, or ask for less."
            )
        yield nodes


def cluster_address() -> str | None:
    """The cluster to join, or None to run an embedded Ray."""
    address = os.environ.get("RAY_ADDRESS")
    return None if address in (None, "", "local") else address


def _shape(config: ClusterConfig, node_gpus: list[int], fewest_ranks: int = 1) -> Shape:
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
    if (config.cpu_workers or 0) % nodes:
        raise UserError(f"cluster.cpu_workers={config.cpu_workers} must be a multiple of cluster.num_nodes={nodes}.")
    return Shape(nodes, gpus or config.cpu_ranks(fewest_ranks) // nodes, on_gpus=gpus > 0)


@contextmanager
def _embedded(gpus: int) -> Iterator[None]:
    # Under `uv run`, Ray would copy the working folder and install the project again for its workers.
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        start_embedded(gpus)
        yield
    finally:
        ray.shutdown()


@contextmanager
def _joined() -> Iterator[None]:
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    try:
        ray.init(address=cluster_address(), logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={cluster_address()} ({first_line(error)}). "
            "Correct the address, or unset it to run on this machine alone."
        ) from error
    try:
        yield
    finally:
        ray.shutdown()
