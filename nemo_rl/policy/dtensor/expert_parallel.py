"""Expert parallelism: each rank of a group has some of a layer's experts, and tokens travel to them and back.

The model's own code runs a rank's experts, on the local part of their stacked parameters. Ranks that have the same
experts shard them under FSDP.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard, distribute_tensor

from nemo_rl.errors import UserError
from nemo_rl.nn.collectives import all_to_all
from nemo_rl.nn.experts import expert_count, expert_layers, sorted_by_expert

KEY = "policy.dtensor_cfg.expert_parallel_size"


def check_spreadable(model: nn.Module) -> int:
    """Returns the number of experts in a layer."""
    layers = expert_layers(model)
    if not layers or any(len(own) != expert_count(experts) for experts in layers for own in experts.parameters()):
        raise UserError(f"This model has no experts that transformers stacks in one tensor. Set {KEY}=1.")
    return expert_count(layers[0])


def spread_experts(model: nn.Module, mesh: DeviceMesh) -> None:
    for experts in expert_layers(model):
        count = expert_count(experts)
        for name, own in list(experts.named_parameters()):
            owner, _, attribute = name.rpartition(".")
            spread = distribute_tensor(own.data, mesh, [Shard(0)], src_data_rank=None)
            setattr(experts.get_submodule(owner), attribute, nn.Parameter(spread, own.requires_grad))
        experts.num_experts = count // mesh.size()
        experts.forward = partial(_dispatch, partial(_run_local, experts, experts.forward), count, mesh.get_group())


def even_shard(ranks: int, parameter: Any) -> Shard:
    """The axis on which FSDP shards. DTensor and FSDP disagree on where the shards of an uneven split lie."""
    for axis, size in enumerate(parameter.to_local().shape):
        if size % ranks == 0:
            return Shard(axis)
    raise UserError(
        f"{ranks} ranks would have the same experts, and cannot shard a tensor of theirs of shape "
        f"{tuple(parameter.to_local().shape)} evenly. Change {KEY} or the number of ranks."
    )


@torch.compiler.disable  # the number of rows that arrive differs from call to call
def _dispatch(
    run: Callable[..., Tensor], count: int, group: dist.ProcessGroup, rows: Tensor, chosen: Tensor, weights: Tensor
) -> Tensor:
    order, leaving = sorted_by_expert(chosen, count)
    arriving = all_to_all(leaving, group)  # from each rank, for each of this rank's experts
    sent, received = rows_by_rank(leaving, arriving, group.size(), len(order))
    experts = (torch.arange(count, device=rows.device) % (count // group.size())).repeat_interleave(
        arriving, output_size=sum(received)
    )
    inputs = all_to_all(rows.index_select(0, order // chosen.shape[1]), group, sent, received)
    weights = all_to_all(weights.reshape(-1, 1).index_select(0, order), group, sent, received)
    outputs = all_to_all(run(inputs, experts[:, None], weights), group, received, sent)
    return outputs.index_select(0, order.argsort()).unflatten(0, chosen.shape).sum(1)


def rows_by_rank(leaving: Tensor, arriving: Tensor, ranks: int, total: int) -> list[list[int]]:
    """How many rows go to each rank, which is `total` in all, and how many come from each. This waits for the GPU."""
    return torch.stack([leaving, arriving]).view(2, ranks, -1).sum(2).tolist()


def _run_local(experts: nn.Module, forward: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    rows = len(inputs[0])
    if not rows:  # the experts must run all the same, so that backward has the collectives of the other ranks
        inputs = tuple(torch.cat([own, own.new_zeros(1, own.shape[1])]) for own in inputs)
    tables: list[Any] = [module._parameters for module in experts.modules()]
    slots = [(table, name, own) for table in tables for name, own in table.items() if own is not None]
    for table, name, own in slots:
        table[name] = own.to_local()
    try:
        return forward(*inputs) if rows else forward(*inputs)[:0]
    finally:
        for table, name, own in slots:
            table[name] = own
