"""The small batch that both workers' self-checks run at start-up, and the tolerance for its logprobs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_rl.batch import Batch

# The largest relative error of the probe's logprobs, by compute dtype. It is several times what rounding gives.
TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 3e-2}


def probe_batch(vocabulary_size: int) -> Batch:
    """Two sequences with a common prefix, and a short unrelated one. Repeats give attention something to find."""
    ids = torch.randint(vocabulary_size, (14,), generator=torch.Generator().manual_seed(0)).tolist()
    prefix = ids[:6]
    sequences = [prefix + ids[6:10] + ids[2:8], prefix + prefix[:5], ids[10:]]
    return Batch.from_sequences(sequences, [[True] * len(sequence) for sequence in sequences])


@contextmanager
def without_slow_kernel_warning() -> Iterator[None]:
    """Silence transformers' warning that its plain recurrences are slow. Only the self-check runs them."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    was_disabled = logger.disabled
    logger.disabled = True
    try:
        yield
    finally:
        logger.disabled = was_disabled
