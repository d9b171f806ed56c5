"""A rank's place among the lanes, and its part of each microbatch. Both workers use this."""

from dataclasses import dataclass
from functools import cache
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base.upload import upload
from nemo_rl.batch import Batch
from nemo_rl.nn.collectives import Group, sum_forward
from nemo_rl.nn.process_group import TIMEOUT
from nemo_rl.objectives.losses import Loss
from nemo_rl.packing.context import localise
from nemo_rl.packing.layout import Layout, lay_out
from nemo_rl.packing.parallelism import Parallelism
from nemo_rl.packing.plan import Microbatch


@dataclass(frozen=True)
class Part:
    batch: Batch  # the whole microbatch's sequences
    layout: Layout  # this lane's rows
    group: Group  # the lanes that share the microbatch

    @property
    def leads(self) -> bool:
        """Whether this lane is the one of its group that counts the loss."""
        return self.group is None or self.group.rank() == 0

    def merged(self, scores: Tensor) -> Tensor:
        """Those of all targets, from those of this lane's, so that a loss sees whole sequences."""
        if self.layout.targets is None:
            return scores
        empty = scores.new_zeros(self.batch.num_targets, *scores.shape[1:])
        return sum_forward(empty.index_copy(0, upload(self.layout.targets, scores.device), scores), self.group)

    def loss(self, scores: Tensor, loss: Loss) -> Tensor:
        """`scores` are as `Sampling.score` gives them. An entropy among them becomes a column."""
        if not len(self.batch):  # a filler has nothing for a loss to read, but must go through backward
            return scores.sum()
        batch = self.batch.columns_to(scores.device)
        if scores.ndim == 2:
            scores, batch = scores[:, 0], batch.with_targets(entropy=scores[:, 1])
        return (loss(scores, batch) * batch.per_target["weight"]).sum()


class Lane:
    def __init__(self, parallelism: Parallelism) -> None:
        """All ranks must construct theirs together."""
        self._groups = {size: _context_group(size, parallelism.tensor) for size in parallelism.context_sizes}

    def part(self, batch: Batch, microbatch: Microbatch, flat: bool = False) -> Part:
        """With `flat`, padded rows too are laid end to end, as they must be to be split."""
        group = self._groups[microbatch.context]
        layout = lay_out(batch, microbatch, flat=flat or group is not None)
        return Part(batch, localise(layout, microbatch.context, group.rank() if group else 0), group)


@cache
def _context_group(size: int, stride: int) -> Group:
    if size == 1:
        return None
    ranks = torch.arange(dist.get_world_size()).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
    return cast(Group, dist.new_subgroups_by_enumeration(ranks.tolist(), timeout=TIMEOUT)[0])
