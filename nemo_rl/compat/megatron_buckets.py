"""Reaching into the buckets of Megatron-Core 0.21's DDP, for `policy/megatron/data_parallel.py`."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn


class Bucket:
    """A range of the buffers of weights and gradients that takes one collective: Megatron's private *bucket group*.

    Attributes:
        parameters: the parameters that lie in it.
    """

    def __init__(self, group: Any) -> None:
        self._group = group
        [self._bucket] = group.buckets  # only Transformer Engine's FP8 weights give a group several
        self.parameters: set[Tensor] = group.params
        size = self._bucket.grad_data.numel() // group.intra_distributed_optimizer_instance_size
        start = size * group.intra_distributed_optimizer_instance_rank
        self._owned = slice(start, start + size)

    def owned_spans(self) -> Iterator[tuple[nn.Parameter, slice]]:
        """Each parameter that overlaps this rank's range, with the overlap as a range of the flattened parameter."""
        for parameter, (start, stop) in self._bucket.param_to_index.items():
            span = slice(max(start, self._owned.start) - start, min(stop, self._owned.stop) - start)
            if span.start < span.stop:
                yield parameter, span

    def keep_only_owned_gradients(self) -> None:
        """Zero the gradients outside this rank's range, and get ready for another reduction."""
        self._bucket.grad_data[: self._owned.start].zero_()
        self._bucket.grad_data[self._owned.stop :].zero_()
        self._group.reset()

    def start_gather(self) -> None:
        """All-gather the weights. With `overlap_param_gather`, `finish_gather` must follow."""
        self._group.start_param_sync()

    def finish_gather(self) -> None:
        self._group.param_gather_dispatched = True  # a reduction resets this, and Megatron would then gather again
        self._group.finish_param_sync(skip_next_bucket_dispatch=True)


def in_forward_order(chunks: Sequence[Any]) -> list[Bucket]:
    """The buckets of DDP chunks, in the order in which a forward first reads them. All data-parallel ranks agree."""
    groups = []
    for chunk in chunks:
        groups += [chunk.param_to_bucket_group[parameter] for parameter in chunk.params_with_grad]
    return [Bucket(group) for group in dict.fromkeys(groups)]
