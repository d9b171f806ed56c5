"""A rank's context-parallel groups, and its part of each microbatch. Both workers use this."""

from dataclasses import dataclass
from functools import cache
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base import progress
from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch, Loss
from nemo_rl.nn.collectives import RankGroup, reduce_from_group
from nemo_rl.nn.outputs import Outputs
from nemo_rl.nn.process_group import collective_timeout
from nemo_rl.packing.context import localise
from nemo_rl.packing.layout import Layout, lay_out
from nemo_rl.packing.parallelism import Parallelism
from nemo_rl.packing.plan import Microbatch


@dataclass(frozen=True)
class LocalMicrobatch:
    batch: Batch  # the whole microbatch's sequences
    layout: Layout  # this rank's rows
    context_group: RankGroup  # the ranks that share the microbatch

    @property
    def counts_loss(self) -> bool:
        """All ranks of a context-parallel group compute the same loss, and only the first reports it."""
        return self.context_group is None or self.context_group.rank() == 0

    def merge(self, outputs: Outputs) -> Outputs:
        """Combine the group's outputs into those of all targets, so that a loss sees whole sequences."""
        if (targets := self.layout.targets) is None:
            return outputs

        def summed(own: Tensor) -> Tensor:
            empty = own.new_zeros(self.batch.num_targets, *own.shape[1:])
            return reduce_from_group(empty.index_copy(0, upload(targets, own.device), own), self.context_group)

        return {name: summed(own) for name, own in outputs.items()}

    def loss(self, outputs: Outputs, loss: Loss) -> Tensor:
        """Add up loss times weight over the targets. It takes the first output, and sees each as a column."""
        if not len(self.batch):  # a filler has nothing for a loss to read, but must go through backward
            return torch.stack([values.sum() for values in outputs.values()]).sum()
        first = next(iter(outputs.values()))
        batch = self.batch.columns_to(first.device).with_targets(**outputs)
        return (loss(first, batch) * batch.per_target["loss_weight"]).sum()


class DataShard:
    def __init__(self, parallelism: Parallelism) -> None:
        """Create the context-parallel process groups, which all ranks must do together."""
        self._groups = {size: _context_group(size, parallelism.tensor) for size in parallelism.context_sizes}

    def localise(self, batch: Batch, microbatch: Microbatch, flat: bool = False) -> LocalMicrobatch:
        """Lay out this rank's rows. Padded rows are laid end to end with `flat`, or if a group splits them."""
        progress.advance()
        group = self._groups[microbatch.context]
        layout = lay_out(batch, microbatch, flat=flat or group is not None)
        return LocalMicrobatch(batch, localise(layout, microbatch.context, group.rank() if group else 0), group)


@cache
def _context_group(size: int, stride: int) -> RankGroup:
    if size == 1:
        return None
    ranks = torch.arange(dist.get_world_size()).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
    return cast(RankGroup, dist.new_subgroups_by_enumeration(ranks.tolist(), timeout=collective_timeout())[0])
