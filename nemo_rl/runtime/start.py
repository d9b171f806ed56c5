"""Choosing the runtime that `cluster.runtime` names, and opening it.

Importing this module imports neither torch nor Ray, and the local runtime never imports Ray.
"""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

from nemo_rl.errors import UserError
from nemo_rl.runtime.config import CPU_SETTINGS, ClusterConfig
from nemo_rl.runtime.layout import ClusterLayout, plan_layout

if TYPE_CHECKING:
    from nemo_rl.generation.config import GenerationConfig
    from nemo_rl.runtime.protocol import Runtime


def plan_cluster(
    config: ClusterConfig, fewest_ranks: int = 1, generation: "GenerationConfig | None" = None
) -> ClusterLayout:
    """Find the GPUs, and divide them between the policy and the generator. No worker is started.

    `layout.plan_layout` describes the arguments and the errors.
    """
    if has_cluster(config):
        from nemo_rl.runtime.ray.cluster import gpus_of_cluster_nodes

        return replace(plan_layout(config, gpus_of_cluster_nodes(), fewest_ranks, generation), on_cluster=True)
    return plan_layout(config, [_gpus_of_this_machine(config)], fewest_ranks, generation)


def open_runtime(config: ClusterConfig, layout: ClusterLayout) -> "AbstractContextManager[Runtime]":
    """A context manager that reserves the hardware of `layout`. Leaving it closes every group that was started."""
    if config.runtime == "local":
        from nemo_rl.runtime.local import open_local_runtime

        return open_local_runtime(layout)

    from nemo_rl.runtime.ray.cluster import open_ray_runtime

    return open_ray_runtime(config, layout)


def has_cluster(config: ClusterConfig) -> bool:
    """Whether the workers run on an existing Ray cluster, and not in this process or on a Ray started for the run."""
    if config.runtime == "local":
        return False

    from nemo_rl.runtime.ray.cluster import cluster_address

    return cluster_address() is not None


def tune_process(config: ClusterConfig) -> None:
    """If the workers will run in this process, give it the CPU settings that Ray's workers get.

    OpenMP reads its settings once, so call this before torch is imported. The settings stay for the process's life.
    """
    if config.runtime == "local":
        for name, value in CPU_SETTINGS.items():
            os.environ.setdefault(name, value)


def _gpus_of_this_machine(config: ClusterConfig) -> int:
    import torch

    from nemo_rl.nn.device import driver_fault

    if config.gpus_per_node != 0:
        fault = driver_fault()
        if fault:
            raise UserError(fault)
    return torch.cuda.device_count()
