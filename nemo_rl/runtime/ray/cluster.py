"""Connecting to Ray, and reserving nodes for the workers."""

import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray._private import ray_constants
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_rl.errors import UserError, first_line
from nemo_rl.nn.device import driver_fault
from nemo_rl.runtime.config import LONGEST_WAIT, ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout
from nemo_rl.runtime.ray.embedded import embedded, keeping_signal_handlers
from nemo_rl.runtime.ray.host import survey_node

# Under `uv run`, Ray would copy the working folder and install the project again for its workers.
ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False


@dataclass(frozen=True)
class Node:
    reservation: PlacementGroup
    index: int  # of its bundle
    id: str
    address: str
    cores: int
    gpus: list[str]
    shared_bytes: int | None = None  # of /dev/shm
    store_bytes: int = 0  # of Ray's object store


def node_gpus(wanted: int | None = None) -> list[int]:
    """The GPUs of this machine, or of each node of the cluster that RAY_ADDRESS names. Starts nothing."""
    if cluster_address() is None:
        if wanted != 0 and (fault := driver_fault()):
            raise UserError(fault)
        return [torch.cuda.device_count()]
    _join()
    return [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]


@contextmanager
def reserve(shape: ClusterLayout, config: ClusterConfig) -> Iterator[list[Node]]:
    """The reservation, and the actors in it, end with the block."""
    with ExitStack() as stack:
        seconds = min(config.reservation_timeout_seconds, LONGEST_WAIT)
        if cluster_address() is None:  # no other job can hold its resources, so it is merely slow
            seconds = min(config.start_timeout_seconds, LONGEST_WAIT)
            stack.enter_context(embedded(shape.gpus[0], seconds))
        else:
            _join()
        reservation = placement_group([{"CPU": 1.0, "GPU": float(gpus)} for gpus in shape.gpus], "STRICT_SPREAD")
        stack.callback(remove_placement_group, reservation)
        # Workers take no GPUs from Ray, as two may share one. A task asks which ones each bundle holds.
        survey: Any = ray.remote(survey_node)
        surveys = [
            survey.options(
                num_gpus=gpus, scheduling_strategy=PlacementGroupSchedulingStrategy(reservation, index)
            ).remote()
            for index, gpus in enumerate(shape.gpus)
        ]
        if ray.wait(surveys, num_returns=len(surveys), timeout=seconds)[1]:
            free = ray.available_resources()
            raise UserError(
                f"The run needs {sum(shape.gpus)} GPUs and a CPU on each of {len(surveys)} nodes, but after "
                f"{seconds:g} s only {free.get('GPU', 0):g} GPUs and {free.get('CPU', 0):g} CPUs are "
                "available. Wait for other jobs, ask for less, or raise cluster.reservation_timeout_seconds."
            )
        resources, nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes()}, []
        for index, (name, address, gpus, shared) in enumerate(ray.get(surveys)):
            cores, store = int(resources[name].get("CPU", 1)), int(resources[name].get("object_store_memory", 0))
            nodes.append(Node(reservation, index, name, address, cores, gpus, shared, store))
        yield nodes


def cluster_address() -> str | None:
    """The cluster to join, or None to run an embedded Ray. The caller of `nemo_rl.train` may have joined one."""
    if (address := os.environ.get("RAY_ADDRESS")) not in (None, "", "local"):
        return address
    return ray.get_runtime_context().gcs_address if ray.is_initialized() else None


def _join() -> None:
    """One connection serves to count the nodes, to reserve them, and for every run of a sweep."""
    if ray.is_initialized():
        return
    try:
        with keeping_signal_handlers():
            ray.init(address=cluster_address(), logging_level=logging.ERROR)
    except (ConnectionError, ValueError, RuntimeError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at RAY_ADDRESS={cluster_address()} ({first_line(error)}). "
            "Correct the address, or unset it to run on this machine alone."
        ) from error
