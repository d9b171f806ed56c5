"""Megatron Core 0.21 on the simulated GPU. One of its private methods reads tensor values, and fake tensors have none.

The replacement still counts as one wait for the GPU, as the original would.
"""

from collections.abc import Callable
from typing import Any

import torch

from nemo_rl.compat.simulated_gpu import patch


def patch_megatron(tokens_between_stages: Callable[[], int]) -> None:
    """Make pipeline stages work without values. Megatron must have been imported already.

    Args:
        tokens_between_stages: Returns the number of tokens of the activations that this rank exchanges with its
            neighbouring pipeline stages, in the current pass.
    """
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator

    def communicate_shapes(communicator: Any, *_: Any) -> tuple[list[int], list[int]]:
        """The shapes that the previous and the next stage would announce."""
        torch.cuda.synchronize()
        shape = [tokens_between_stages(), 1, communicator.config.hidden_size]
        return shape, shape

    patch(P2PCommunicator, "_communicate_shapes", communicate_shapes)
