"""Finding a rank's part of each microbatch under context parallelism. Both workers use this in every pass.

A *data shard* is a set of ranks that gets the same microbatches. With context parallelism, a group of ranks from
consecutive data shards splits the tokens of a microbatch, and afterwards merges the outputs.
"""

from dataclasses import dataclass
from functools import cache
from typing import cast

import torch
import torch.distributed as dist

from nemo_rl.base.upload import upload
from nemo_rl.base.worker_process import report_progress
from nemo_rl.batch import Batch
from nemo_rl.nn.collectives import RankGroup, reduce_from_group
from nemo_rl.nn.outputs import Outputs
from nemo_rl.nn.process_group import collective_timeout
from nemo_rl.packing.layout import Layout, context_parallel_part, lay_out
from nemo_rl.packing.parallelism import Parallelism
from nemo_rl.packing.plan import Microbatch


@dataclass(frozen=True)
class LocalMicrobatch:
    """A microbatch as one rank sees it."""

    batch: Batch  # all sequences of the microbatch
    layout: Layout  # the tokens that this rank feeds to the model
    context_group: RankGroup  # the ranks that split the microbatch, or None if this rank has all of it

    @property
    def counts_loss(self) -> bool:
        """Whether this rank reports the loss. All ranks of a context-parallel group compute it; the first reports."""
        return self.context_group is None or self.context_group.rank() == 0

    def merge(self, outputs: Outputs) -> Outputs:
        """Collect the outputs of all targets from the context-parallel group, so that a loss sees whole sequences."""
        local_targets = self.layout.targets
        if local_targets is None:
            return outputs
        merged = {}
        for name, values in outputs.items():
            zeros = values.new_zeros(self.batch.num_targets, *values.shape[1:])
            placed = zeros.index_copy(0, upload(local_targets, values.device), values)
            merged[name] = reduce_from_group(placed, self.context_group)
        return merged


class DataShard:
    """This rank's context-parallel process groups, one for each size that the planner may choose."""

    def __init__(self, parallelism: Parallelism) -> None:
        """Create the process groups, which all ranks must do together."""
        self._groups = {size: _context_group(size, parallelism.tensor) for size in parallelism.context_sizes}

    def localise(self, batch: Batch, microbatch: Microbatch, flat: bool = False) -> LocalMicrobatch:
        """Lay out this rank's tokens of a microbatch, whose sequences are `batch`.

        Padded rows are laid end to end in one row if `flat` is set, or if a context-parallel group splits them.
        """
        report_progress()
        group = self._groups[microbatch.context]
        whole_layout = lay_out(batch, microbatch, flat=flat or group is not None)
        local_layout = context_parallel_part(whole_layout, microbatch.context, group.rank() if group else 0)
        return LocalMicrobatch(batch, local_layout, group)


@cache
def _context_group(size: int, stride: int) -> RankGroup:
    """This rank's group of `size` ranks that lie `stride` apart. The ranks between them are tensor-parallel."""
    if size == 1:
        return None
    ranks_by_group = torch.arange(dist.get_world_size()).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
    group, _ = dist.new_subgroups_by_enumeration(ranks_by_group.tolist(), timeout=collective_timeout())
    return cast(RankGroup, group)
