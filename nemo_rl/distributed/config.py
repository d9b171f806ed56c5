"""The `cluster` section."""

from math import lcm

from pydantic import NonNegativeInt, PositiveInt

from nemo_rl.section import Section


class ClusterConfig(Section):
    num_nodes: PositiveInt = 1
    gpus_per_node: NonNegativeInt | None = None
    cpu_workers: PositiveInt | None = None

    def cpu_ranks(self, fewest: int) -> int:
        return self.cpu_workers or lcm(self.num_nodes, fewest)
