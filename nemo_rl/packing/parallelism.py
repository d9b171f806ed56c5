"""How the policy's ranks are arranged, and what that asks of a microbatch."""

from dataclasses import dataclass
from math import lcm

FP8_ROWS = 16


@dataclass(frozen=True)
class Parallelism:
    """Ranks are numbered with the tensor axis innermost, then context, data and pipeline.

    A *data shard* is the ranks at one place on the data and context axes, which all get the same microbatches. A
    context-parallel group is consecutive data shards, starting at a multiple of its size.
    """

    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1
    sequence: bool = False
    dynamic_context: bool = False
    fp8: bool = False
    virtual: int = 1  # the chunks of layers on each pipeline stage
    shard: int = 1  # the data shards must be a multiple of this

    @property
    def context_sizes(self) -> tuple[int, ...]:
        """The sizes that a microbatch's group may have, largest first. Each divides the one before."""
        sizes = [self.context]
        while self.dynamic_context and sizes[-1] > 1:
            sizes.append(next(size for size in range(sizes[-1] // 2, 0, -1) if sizes[-1] % size == 0))
        return tuple(sizes)

    @property
    def alignment(self) -> int:
        """A data shard's tokens must be a multiple of this, and a pack's of this times its context size."""
        return (FP8_ROWS if self.fp8 else 1) * (self.tensor if self.sequence or self.fp8 else 1)

    @property
    def fewest_ranks(self) -> int:
        """The smallest world size. Experts are spread over data shards, so they need no axis of their own."""
        return self.tensor * self.pipeline * lcm(self.context, self.expert, self.shard)

    def microbatches(self, needed: int) -> int:
        """How many a data shard must have. With virtual stages they go round the pipeline in groups of one a stage.

        Megatron 0.21 hangs on a single group, where some stages are still warming up while others send both ways.
        """
        return max(2, -(-needed // self.pipeline)) * self.pipeline if self.virtual > 1 and needed else needed

    def data_shards(self, ranks: int) -> int:
        return ranks // (self.tensor * self.pipeline)

    def data_shard_of(self, rank: int, ranks: int) -> int:
        return rank // self.tensor % self.data_shards(ranks)

    def reporting_rank(self, shard: int, ranks: int) -> int:
        """The rank whose outputs the driver takes for a data shard: the first of its last pipeline stage."""
        return ((self.pipeline - 1) * self.data_shards(ranks) + shard) * self.tensor
