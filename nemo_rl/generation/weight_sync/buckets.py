"""Reading a policy rank's weights in buckets, and packing a bucket into one buffer.

A *bucket* is a dict of whole tensors with a bounded total size. A *refit* (sending the policy's weights to the
generation engines) moves one bucket at a time, so that no rank holds a whole model, while small tensors do not each pay
a transfer's latency.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import prod
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_rl.base.worker_process import report_progress
from nemo_rl.nn import lora, pretrained
from nemo_rl.nn.weight_files import buckets
from nemo_rl.policy.worker import PolicyWorker

# The size limit of a bucket, by device type. It is large enough to hide a broadcast's latency, and on a CPU small
# enough that packing one bucket overlaps with loading another.
BUCKET_BYTES = {"cuda": 256 * 2**20, "cpu": 32 * 2**20}
_ALIGNMENT = 256  # each tensor starts at a multiple of this many bytes in its buffer

type Contents = Sequence[tuple[str, Sequence[int], str]]  # the name, shape and dtype of each tensor in a bucket


def contents_of(bucket: Mapping[str, Tensor]) -> Contents:
    """Describe a bucket in plain values, which can be sent as JSON."""
    return [(name, list(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for name, tensor in bucket.items()]


def size_of(contents: Contents) -> int:
    """The bytes of the buffer that holds a bucket."""
    return sum(aligned(_tensor_bytes(shape, dtype)) for _, shape, dtype in contents)


def unpack(buffer: Tensor, contents: Contents) -> dict[str, Tensor]:
    """The bucket's tensors, as views of a uint8 buffer."""
    views = {}
    start = 0
    for name, shape, dtype in contents:
        size = _tensor_bytes(shape, dtype)
        views[name] = buffer[start : start + size].view(getattr(torch, dtype)).view(tuple(shape))
        start += aligned(size)
    return views


def pack(bucket: Mapping[str, Tensor], buffer: Tensor) -> None:
    """Copy the bucket's tensors into a uint8 buffer of at least `size_of` bytes."""
    for name, view in unpack(buffer, contents_of(bucket)).items():
        view.copy_(bucket[name])


def _tensor_bytes(shape: Sequence[int], dtype: str) -> int:
    return prod(shape) * getattr(torch, dtype).itemsize


def aligned(size: int) -> int:
    """The first offset from `size` on at which a tensor may start."""
    return (size + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


@dataclass(frozen=True)
class StreamSpec:
    """The form in which an engine wants its weights."""

    # The model's transformers config, if the engine takes tensors named and shaped as in the model's files, as vLLM
    # does. With None, they come as the loaded transformers model has them.
    stored_as: Any = None
    bucket_bytes: int | None = None  # by default, `BUCKET_BYTES`
    trains_tower: bool = False  # with `stored_as`: whether the vision tower's weights come too


class BucketStream:
    """One policy rank's source of buckets. It runs in the rank's process.

    Where a method takes `with_base`, False leaves out the frozen base weights, so that only LoRA factors remain.
    """

    def __init__(self, worker: PolicyWorker, spec: StreamSpec) -> None:
        self.worker = worker
        self.listing = worker.weight_listing()
        self.bucket_bytes = spec.bucket_bytes or BUCKET_BYTES[worker.device.type]
        self.ranks_per_stage = dist.get_world_size() // len(self.listing.stages)
        self.stage, self.rank_in_stage = divmod(dist.get_rank(), self.ranks_per_stage)
        self._to_stored_form = None
        if spec.stored_as is not None:
            self._to_stored_form = pretrained.as_stored(spec.stored_as, spec.trains_tower)

    def stages(self, with_base: bool) -> list[dict[str, Tensor]]:
        """The tensors that each pipeline stage sends, on the meta device."""
        if with_base:
            return self.listing.stages
        return [_lora_factors(stage_tensors) for stage_tensors in self.listing.stages]

    def buckets(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
        """Convert named tensors to the engine's form, and group them into buckets."""
        for bucket in buckets(self._in_engine_form(weights), self.bucket_bytes):
            report_progress()
            yield bucket

    def all_weights(self, with_base: bool = True) -> Iterator[tuple[str, Tensor]]:
        """The tensors of every pipeline stage, on every rank. All ranks must iterate together."""
        if len(self.listing.stages) == 1:
            yield from self.worker.weights(with_base)
            return
        broadcasts = self._broadcast_stages(with_base)
        current = next(broadcasts, None)
        while current is not None:
            work, tensors = current
            # Start the next broadcast before the caller uses this bucket, unless this is one tensor past the limit.
            # A layer's stacked experts may take many GiB, and as much again in the engine's form.
            is_large = sum(tensor.nbytes for tensor in tensors.values()) > self.bucket_bytes
            current = None if is_large else next(broadcasts, None)
            work.wait()
            yield from tensors.items()
            del work, tensors
            if is_large:
                current = next(broadcasts, None)

    def _in_engine_form(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            if self._to_stored_form is None or lora.is_factor(name):  # a model's files have no LoRA factors
                yield name, tensor
            else:
                yield from self._to_stored_form([(name, tensor)])

    def _broadcast_stages(self, with_base: bool) -> Iterator[tuple[Any, dict[str, Tensor]]]:
        """Start to broadcast each bucket from the first rank of its stage. Yields the work handle and the tensors."""
        for stage, stage_tensors in enumerate(self.stages(with_base)):
            # The first few ranks of the stage hold its tensors between them, and gather them together.
            takes_part_in_gather = stage == self.stage and self.rank_in_stage < self.listing.group_size
            gathered = self.worker.weights(with_base) if takes_part_in_gather else iter(())
            for meta_bucket in buckets(stage_tensors.items(), self.bucket_bytes):
                contents = contents_of(meta_bucket)
                buffer = torch.empty(size_of(contents), dtype=torch.uint8, device=self.worker.device)
                pack(dict(islice(gathered, len(contents))), buffer)
                work = dist.broadcast(buffer, stage * self.ranks_per_stage, async_op=True)
                yield work, unpack(buffer, contents)
                del work, buffer  # before the next buffer is allocated


def _lora_factors(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if lora.is_factor(name)}
