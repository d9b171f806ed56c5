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
    # glibc keeps the memory of freed tensors of up to 32 MiB for the next step. Fresh pages would each cost a fault.
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    "MALLOC_TOP_PAD_": str(2**26),  # or it would still return the emptied heaps of other threads than the main one
}


class ClusterConfig(Section):
    """Where the workers run, how many there are, and how long the driver waits for them."""

    runtime: Literal["ray", "local"] = "ray"
    """`ray` runs each worker in its own process. `local` runs one rank, its engine, and your reward and loss in the
    calling process, without Ray. See docs/how-to/debug-in-one-process.md.
    """

    num_nodes: PositiveInt = 1
    """The number of nodes to run on. More than one needs a running Ray cluster."""

    gpus_per_node: NonNegativeInt | None = None
    """The number of GPUs to use on each node. 0 trains on the CPU. Null means all the GPUs that are found."""

    cpu_workers: PositiveInt | None = None
    """The total number of policy ranks in a run without GPUs. Null means the fewest that the nodes and the parallel
    sizes need.
    """

    reservation_timeout_seconds: PositiveFloat = 120
    """How long, in seconds, to wait for GPUs that other jobs hold."""

    start_timeout_seconds: PositiveFloat = 7200
    """The longest time without progress, in seconds, while Ray and the workers start. A model's download must finish
    within this time. See docs/reference/faults.md#lost-workers.
    """

    call_timeout_seconds: PositiveFloat = 3600
    """The longest time without progress, in seconds, in any later call of a worker. One microbatch, or eight decoding
    steps, must finish within this time.
    """

    max_restarts: NonNegativeInt = 3
    """How many times lost workers are replaced between two checkpoints before the run gives up."""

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
