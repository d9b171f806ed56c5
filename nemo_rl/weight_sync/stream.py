"""A policy rank's weights as the generator takes them, in buckets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base import progress
from nemo_rl.nn import pretrained
from nemo_rl.nn.weight_files import buckets
from nemo_rl.policy.protocol import PolicyWorker
from nemo_rl.weight_sync.buckets import BUCKET_BYTES, contents_of, pack, size_of, unpack


@dataclass(frozen=True)
class StreamSpec:
    stored_as: Any = None  # the model's config, if the engine takes tensors as a model's files have them
    bucket_bytes: int | None = None


class BucketStream:
    def __init__(self, worker: PolicyWorker, spec: StreamSpec) -> None:
        self.worker, self.listing = worker, worker.weight_listing()
        self.limit = spec.bucket_bytes or BUCKET_BYTES[worker.device.type]
        self._as_stored = iter if spec.stored_as is None else pretrained.as_stored(spec.stored_as)
        self.ranks_per_stage = dist.get_world_size() // len(self.listing.stages)
        self.stage, self.rank_in_stage = divmod(dist.get_rank(), self.ranks_per_stage)

    def buckets(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        for bucket in buckets(self._as_stored(weights), self.limit):
            progress.advance()
            yield bucket

    def all_weights(self) -> Iterator[tuple[str, Tensor]]:
        """Those of every stage, on every rank. All ranks must go through them together."""
        if len(self.listing.stages) == 1:
            yield from self.worker.weights()
            return
        end: Any = None
        for (work, tensors), _ in pairwise(chain(self._broadcasts(), [end])):  # so the next is under way
            work.wait()
            yield from tensors.items()

    def _broadcasts(self) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        for stage, listed in enumerate(self.listing.stages):
            gathers = stage == self.stage and self.rank_in_stage < self.listing.group_size
            own = self.worker.weights() if gathers else iter(())
            for contents in map(contents_of, buckets(listed.items(), self.limit)):
                buffer = torch.empty(size_of(contents), dtype=torch.uint8, device=self.worker.device)
                pack(dict(islice(own, len(contents))), buffer)
                yield dist.broadcast(buffer, stage * self.ranks_per_stage, async_op=True), unpack(buffer, contents)
