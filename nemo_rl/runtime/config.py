"""The `cluster` section."""

from math import lcm

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from nemo_rl.base.section import Section

LONGEST_WAIT = 2 * 10**6  # seconds. Parts of Ray count milliseconds in 32 bits


class ClusterConfig(Section):
    num_nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt | None = None
    cpu_workers: PositiveInt | None = None
    reservation_timeout_seconds: PositiveFloat = 120
    start_timeout_seconds: PositiveFloat = 7200
    call_timeout_seconds: PositiveFloat = 3600
    max_restarts: NonNegativeInt = 3

    @property
    def collective_timeout_seconds(self) -> float:
        """Longer than the driver waits, because only the driver can name the rank that the others are waiting for."""
        return min(2 * max(self.start_timeout_seconds, self.call_timeout_seconds) + 600, LONGEST_WAIT)

    def cpu_ranks(self, nodes: int, fewest: int) -> int:
        return self.cpu_workers or lcm(nodes, fewest)
