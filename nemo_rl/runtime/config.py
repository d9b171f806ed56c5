"""The `cluster` config section, and the environment variables that both runtimes give their workers."""

from math import lcm
from typing import Literal

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.base.section import Section

LONGEST_WAIT = 2 * 10**6  # the cap on any timeout, in seconds. Parts of Ray count milliseconds in 32 bits

# The environment variable that tells a run's generator replicas apart, so that each has a separate compile cache.
REPLICA_NAME = "NEMO_RL_REPLICA"

# Environment variables that make torch faster or smaller on a CPU. A value that the user has set takes precedence.
CPU_SETTINGS = {
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads slow a step severalfold once anything else wants a core
    "GOMP_SPINCOUNT": "10000",  # but a short spin bridges the gap between two small operations
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors, which are allocated anew in every step
    # oneDNN caches compiled code for each tensor shape, and packed batches seldom repeat a shape. At their default
    # sizes, oneDNN's cache and torch's take 700 MiB or more.
    "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64",
    "LRU_CACHE_CAPACITY": "64",
}


class ClusterConfig(Section):
    """Where the workers run, how many there are, and how long the driver waits for them."""

    runtime: Literal["ray", "local"] = "ray"  # local: one rank and its engine, in the calling process
    num_nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt | None = None
    cpu_workers: PositiveInt | None = None
    reservation_timeout_seconds: PositiveFloat = 120
    start_timeout_seconds: PositiveFloat = 7200
    call_timeout_seconds: PositiveFloat = 3600
    max_restarts: NonNegativeInt = 3

    @property
    def collective_timeout_seconds(self) -> float:
        """The timeout of the workers' process groups.

        It is longer than the driver's timeouts, because only the driver can name the rank that the others wait for.
        """
        return min(2 * max(self.start_timeout_seconds, self.call_timeout_seconds) + 600, LONGEST_WAIT)

    def cpu_ranks(self, nodes: int, fewest: int) -> int:
        """The number of policy ranks in a run without GPUs.

        Unless `cpu_workers` is set, it is the smallest multiple of both the number of `nodes` and the `fewest` ranks
        that the parallel layout needs.
        """
        return self.cpu_workers or lcm(nodes, fewest)
