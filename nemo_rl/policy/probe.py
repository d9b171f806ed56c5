"""What both workers' start-up self-checks run, and how far its logprobs may be from the model's own."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from nemo_rl.batch import Batch

# Relative error of the probe's logprobs; several times what rounding gives.
TOLERANCE = {torch.float32: 3e-5, torch.bfloat16: 3e-2}


def probe_batch(vocabulary: int) -> Batch:
    """Two sequences with a common prefix, and a short unrelated one. Repeats give attention something to find."""
    ids = torch.randint(vocabulary, (14,), generator=torch.Generator().manual_seed(0)).tolist()
    prefix = ids[:6]
    sequences = [prefix + ids[6:10] + ids[2:8], prefix + prefix[:5], ids[10:]]
    return Batch.from_sequences(sequences, [[True] * len(sequence) for sequence in sequences])


@contextmanager
def without_kernel_advice() -> Iterator[None]:
    """transformers warns that its own recurrences are slow, but only the probe runs those."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    was, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was
