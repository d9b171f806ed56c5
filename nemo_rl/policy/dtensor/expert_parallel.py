"""Expert parallelism: each rank of a group holds some of a layer's experts, and tokens travel to them and back.

The model's code runs a rank's experts, on the local shard of their stacked parameters. Ranks that hold the same
experts shard them further under FSDP. `sharding.py` sets up both.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from nemo_rl.compat.torch_modules import parameter_slots, parameters_replaced
from nemo_rl.errors import UserError
from nemo_rl.nn.collectives import all_to_all
from nemo_rl.nn.experts import expert_count, expert_layers, sorted_by_expert


def count_stacked_experts(model: nn.Module, key: str) -> int:
    """Return the number of experts in a layer.

    Raises UserError unless the first axis of every expert parameter indexes the experts, as expert parallelism needs.
    `key` is the config key of the expert-parallel size, for the message.
    """
    layers = expert_layers(model)
    if not layers or not all(map(_is_stacked, layers)):
        raise UserError(f"This model has no experts that transformers stacks in one tensor. Set {key}=1.")
    return expert_count(layers[0])


def distribute_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    """Split each layer's experts over the mesh, and make its forward send each token to its experts, in place."""
    for experts in expert_layers(model):
        num_experts = expert_count(experts)
        for module, name, parameter in parameter_slots(experts):
            tensor = distribute_tensor(parameter.data, mesh, [Shard(0)], src_data_rank=None)
            setattr(module, name, nn.Parameter(tensor, parameter.requires_grad))
        experts.num_experts = num_experts // mesh.size()
        experts.forward = partial(_dispatch, experts, experts.forward, num_experts, mesh.get_group())


def even_placement(parameter: Any, num_shards: int, key: str) -> Shard:
    """The first axis on which FSDP can shard this rank's experts evenly.

    DTensor and FSDP disagree on where the shards of an uneven split lie, so UserError is raised if no axis is even.
    """
    local_shape = tuple(parameter.to_local().shape)
    for axis, size in enumerate(local_shape):
        if size % num_shards == 0:
            return Shard(axis)
    raise UserError(
        f"{num_shards} ranks would have the same experts, and cannot shard a tensor of theirs of shape "
        f"{local_shape} evenly. Change {key} or the number of ranks."
    )


def rows_by_rank(leaving: Tensor, arriving: Tensor, num_ranks: int, total_leaving: int) -> list[list[int]]:
    """Sum row counts per expert into two lists: how many rows go to each rank, and how many come from each rank.

    This waits for the GPU. `nemo-rl estimate` replaces it by a function that needs only `total_leaving`.
    """
    return torch.stack([leaving, arriving]).view(2, num_ranks, -1).sum(2).tolist()


def _is_stacked(experts: nn.Module) -> bool:
    return all(len(parameter) == expert_count(experts) for parameter in experts.parameters())


@torch.compiler.disable  # the number of rows that arrive differs from call to call
def _dispatch(
    experts: nn.Module,
    local_forward: Callable[..., Tensor],
    num_experts: int,
    group: dist.ProcessGroup,
    hidden: Tensor,  # [tokens, hidden]
    chosen: Tensor,  # [tokens, choices]: expert indices
    weights: Tensor,  # [tokens, choices]
) -> Tensor:
    """The forward of a layer's experts. Each pair of a token and a chosen expert travels as one row."""
    order, leaving = sorted_by_expert(chosen, num_experts)  # the order of the rows, and their count for each expert
    arriving = all_to_all(leaving, group)  # the count from each rank, for each of this rank's experts
    sent, received = rows_by_rank(leaving, arriving, group.size(), len(order))
    local_indices = torch.arange(num_experts, device=hidden.device) % (num_experts // group.size())
    expert_of_row = local_indices.repeat_interleave(arriving, output_size=sum(received))

    rows = all_to_all(hidden.index_select(0, order // chosen.shape[1]), group, sent, received)
    row_weights = all_to_all(weights.reshape(-1, 1).index_select(0, order), group, sent, received)
    outputs = _run_local_experts(experts, local_forward, rows, expert_of_row[:, None], row_weights)
    outputs = all_to_all(outputs, group, received, sent)
    return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(1)


def _run_local_experts(experts: nn.Module, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    local_parameters = [(module, name, parameter.to_local()) for module, name, parameter in parameter_slots(experts)]
    with parameters_replaced(local_parameters):
        if len(inputs[0]):
            return forward(*inputs)
        # With no rows the experts run on a dummy row, so that backward has the same collectives as on other ranks.
        padded = [torch.cat([tensor, tensor.new_zeros(1, tensor.shape[1])]) for tensor in inputs]
        return forward(*padded)[:0]
