"""Moving the policy's weights to the generator, through Ray's object store."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from nemo_rl.distributed.group import ActorGroup
from nemo_rl.generation.protocol import Engine
from nemo_rl.policy.protocol import PolicyWorker

BUCKET_BYTES = 128 * 2**20

# Ray maps NumPy arrays without copying them, but pickles tensors; and NumPy has no bfloat16.
type Wire = dict[str, tuple[NDArray[np.uint8], torch.dtype, torch.Size]]


def refit(policy: ActorGroup, engines: ActorGroup, version: int, bucket_bytes: int = BUCKET_BYTES) -> None:
    """One bucket is under way at a time, and none passes through the driver."""
    while True:
        # Every rank takes part in gathering a tensor, and the first sends it.
        calls = [policy.submit(rank, _send, rank == 0, bucket_bytes, num_returns=2) for rank in range(policy.size)]
        if not policy.gather([more for more, _ in calls])[0]:
            break
        engines.gather([engines.submit(rank, _receive, calls[0][1]) for rank in range(engines.size)])
    engines.call("finish_refit", version)


def buckets(weights: Iterable[tuple[str, Tensor]], limit: int) -> Iterator[dict[str, Tensor]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor travels alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def _send(worker: PolicyWorker, state: dict[str, Any], is_sender: bool, limit: int) -> tuple[bool, Wire]:
    """Whether there was a next bucket, and the bucket."""
    bucket = next(state.setdefault("buckets", buckets(worker.weights(), limit)), None)
    if bucket is None:
        del state["buckets"]
    if bucket is None or not is_sender:
        return bucket is not None, {}
    return True, {
        name: (tensor.cpu().reshape(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape)
        for name, tensor in bucket.items()
    }


def _receive(engine: Engine, state: dict[str, Any], wire: Wire) -> None:
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # the arrays are read-only
        tensors = {name: torch.from_numpy(raw).view(dtype).view(shape) for name, (raw, dtype, shape) in wire.items()}
    engine.load_weights(tensors)
