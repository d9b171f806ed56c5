"""How a model's ranks are arranged, and what that requires of its microbatches. Driver and workers both use it."""

from dataclasses import dataclass
from math import lcm

FP8_ROWS = 16  # FP8 kernels need matrix sizes that are multiples of this


@dataclass(frozen=True)
class Parallelism:
    """The size of each kind of parallelism.

    Ranks are numbered with the tensor axis innermost, then context, data and pipeline.

    A *data shard* is the ranks at one position on the data and context axes, which all get the same microbatches.
    A context-parallel group is consecutive data shards, starting at a multiple of its size.
    """

    tensor: int = 1
    context: int = 1
    pipeline: int = 1
    expert: int = 1
    expert_tensor: int = 1  # the ranks that split each expert's units, on the Megatron worker
    sequence: bool = False  # sequence parallelism, within the tensor-parallel group
    dynamic_context: bool = False  # whether a microbatch of short sequences may use a smaller context-parallel group
    fp8: bool = False
    virtual: int = 1  # virtual pipeline stages: the chunks of layers on each pipeline stage
    shard: int = 1  # FSDP's `dp_shard_size`, if set: the number of data shards must be a multiple of it

    @property
    def context_sizes(self) -> tuple[int, ...]:
        """The sizes that a microbatch's context-parallel group may have, largest first. Each divides the previous."""
        sizes = [self.context]
        while self.dynamic_context and sizes[-1] > 1:
            sizes.append(next(size for size in range(sizes[-1] // 2, 0, -1) if sizes[-1] % size == 0))
        return tuple(sizes)

    @property
    def alignment(self) -> int:
        """In each microbatch, the number of tokens on one data shard must be a multiple of this."""
        per_rank = FP8_ROWS if self.fp8 else 1
        ranks = self.tensor if self.sequence or self.fp8 else 1
        return per_rank * ranks

    @property
    def fewest_ranks(self) -> int:
        """The smallest world size. Experts are spread over a stage's ranks, so they need no separate axis."""
        return self.pipeline * lcm(self.tensor * lcm(self.context, self.shard), self.expert_tensor * self.expert)

    def microbatches(self, needed: int) -> int:
        """Round up a data shard's number of microbatches to one that the pipeline schedule can run.

        With virtual stages, microbatches go through the pipeline in rounds of one per stage. Megatron 0.21 hangs on a
        single round, in which some stages are still warming up while others send both ways, so there are at least two.
        """
        if self.virtual == 1 or not needed:
            return needed
        rounds = max(2, -(-needed // self.pipeline))
        return rounds * self.pipeline

    def data_shards(self, ranks: int) -> int:
        """The number of data shards in a world of `ranks` ranks."""
        return ranks // (self.tensor * self.pipeline)

    def data_shard_of(self, rank: int, ranks: int) -> int:
        """The data shard that `rank` belongs to, in a world of `ranks` ranks."""
        return rank // self.tensor % self.data_shards(ranks)

    def reporting_rank(self, shard: int, ranks: int) -> int:
        """The rank whose outputs the driver takes for a data shard: its first rank on the last pipeline stage."""
        return ((self.pipeline - 1) * self.data_shards(ranks) + shard) * self.tensor
