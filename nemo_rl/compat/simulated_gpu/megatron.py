"""Megatron Core 0.21 on the simulated GPU. Two of its private methods read tensor values, and fake tensors have none.

Each replacement still counts as one wait for the GPU, as the original would.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_rl.compat.simulated_gpu import patch


def patch_megatron(tokens_between_stages: Callable[[], int]) -> None:
    """Make pipeline stages and expert routing work without values. Megatron must have been imported already.

    Args:
        tokens_between_stages: Returns the number of tokens of the activations that this rank exchanges with its
            neighbouring pipeline stages, in the current pass.
    """
    from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
    from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher

    def communicate_shapes(communicator: Any, *_: Any) -> tuple[list[int], list[int]]:
        """The shapes that the previous and the next stage would announce."""
        torch.cuda.synchronize()
        shape = [tokens_between_stages(), 1, communicator.config.hidden_size]
        return shape, shape

    patch(P2PCommunicator, "_communicate_shapes", communicate_shapes)
    patch(MoEAlltoAllTokenDispatcher, "_maybe_dtoh_and_synchronize", _route_evenly)


def _route_evenly(dispatcher: Any, point: str, tokens_per_expert: Tensor) -> Tensor:
    """Where Megatron would copy the router's counts to the host, let every rank spread its tokens evenly.

    This rank is given the last experts, which get any tokens that are left over.
    """
    if point == dispatcher.cuda_sync_point:
        torch.cuda.synchronize()
    if point != dispatcher.cuda_dtoh_point:
        return tokens_per_expert
    expert_ranks = dispatcher.ep_size
    tensor_ranks = dispatcher.tp_size
    experts = dispatcher.num_experts
    sent = (dispatcher.num_out_tokens + torch.arange(experts)) // experts  # by any one rank, to each expert
    sent = sent.view(expert_ranks, -1)  # [expert ranks, experts of a rank]
    received = sent[-1].expand(tensor_ranks * expert_ranks, -1)  # [sending ranks, experts of this rank]
    dispatcher.input_splits = sent.sum(1).numpy()
    dispatcher.output_splits = received[:expert_ranks].sum(1).numpy()
    dispatcher.output_splits_tp = received.sum(1)[:tensor_ranks].numpy() * expert_ranks
    dispatcher.num_global_tokens_per_local_expert = received
    return received.sum(0)
