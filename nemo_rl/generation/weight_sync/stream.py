"""A policy rank's weights as the generator takes them, in buckets."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base import progress
from nemo_rl.generation.weight_sync.buckets import BUCKET_BYTES, contents_of, pack, size_of, unpack
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.weight_files import buckets
from nemo_rl.policy.protocol import PolicyWorker


@dataclass(frozen=True)
class StreamSpec:
    stored_as: Any = None  # the model's config, if the engine takes tensors as a model's files have them
    bucket_bytes: int | None = None


class BucketStream:
    def __init__(self, worker: PolicyWorker, spec: StreamSpec) -> None:
        self.worker, self.listing = worker, worker.weight_listing()
        self.limit = spec.bucket_bytes or BUCKET_BYTES[worker.device.type]
        self._as_stored = None if spec.stored_as is None else pretrained.as_stored(spec.stored_as)
        self.ranks_per_stage = dist.get_world_size() // len(self.listing.stages)
        self.stage, self.rank_in_stage = divmod(dist.get_rank(), self.ranks_per_stage)

    def stages(self, with_base: bool) -> list[dict[str, Tensor]]:
        """What each pipeline stage sends, on the meta device. Without the base, that is an adapter's factors."""
        return [
            {name: tensor for name, tensor in listed.items() if with_base or lora.is_factor(name)}
            for listed in self.listing.stages
        ]

    def buckets(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        for bucket in buckets(self._as_the_engine_takes_them(weights), self.limit):
            progress.advance()
            yield bucket

    def all_weights(self, with_base: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Those of every stage, on every rank. All ranks must go through them together."""
        if len(self.listing.stages) == 1:
            yield from self.worker.weights(with_base)
            return
        end: Any = None
        for (work, tensors), _ in pairwise(chain(self._broadcasts(with_base), [end])):  # so the next is under way
            work.wait()
            yield from tensors.items()

    def _as_the_engine_takes_them(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if self._as_stored is None or lora.is_factor(name):  # a model's files have no factors
                yield name, tensor
            else:
                yield from self._as_stored([(name, tensor)])

    def _broadcasts(self, with_base: bool) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        for stage, listed in enumerate(self.stages(with_base)):
            gathers = stage == self.stage and self.rank_in_stage < self.listing.group_size
            gathered = self.worker.weights(with_base) if gathers else iter(())
            for contents in map(contents_of, buckets(listed.items(), self.limit)):
                buffer = torch.empty(size_of(contents), dtype=torch.uint8, device=self.worker.device)
                pack(dict(islice(gathered, len(contents))), buffer)
                yield dist.broadcast(buffer, stage * self.ranks_per_stage, async_op=True), unpack(buffer, contents)
