"""Dividing a model among the ranks, with FSDP2."""

import logging
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import cache, partial
from math import lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from nemo_rl.nn.experts import expert_layers
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.nn.towers import towers
from nemo_rl.nn.weight_files import Box, whole_box
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.expert_parallel import even_shard, spread_experts
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.tensor_parallel import TensorParallel

# torch warns of rounding whenever `whole` takes two collectives, but a gather is exact.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)


def sharded_scorer(
    model: Any, policy: PolicyConfig, dtype: torch.dtype, device: torch.device, kernels: Kernels, split: bool
) -> PackedModel:
    """Shard a model that is on the meta device, and give its shards memory. `split` allows tensors and experts too."""
    parallel, config, ranks = policy.parallelism, policy.dtensor_cfg, dist.get_world_size()
    tensor, splitter = parallel.tensor if split else 1, None
    shard = partial(_shard, dtype=dtype, device=device, offload=config.cpu_offload)
    mesh = _mesh(device.type, config.shard_size(ranks) * parallel.tensor // tensor, "tensor", tensor)
    if tensor > 1:
        splitter = TensorParallel(model, layers_of(model), mesh["tensor"], parallel.sequence)
    packed_model = PackedModel(model, device, splitter, kernels)
    if split and parallel.expert > 1:
        by_expert = _mesh(device.type, config.expert_shard_size(ranks), "expert", parallel.expert)
        spread_experts(model, by_expert["expert"])
        shard(expert_layers(model), by_expert, even_shard)
    # Embedding and head both belong to the root, which keeps a tie between them. A tower is never gathered.
    unused = [tower for tower in towers(model) if not isinstance(tower, nn.ModuleList | nn.ModuleDict)]
    shard([*unused, *layers_of(model), packed_model], mesh, _without_padding)
    return packed_model.to_empty(device="cpu" if config.cpu_offload else device)


def ranks_per_replica(policy: PolicyConfig) -> int:
    """So many ranks in a row hold a whole model between them."""
    parallel, config, ranks = policy.parallelism, policy.dtensor_cfg, dist.get_world_size()
    return lcm(config.shard_size(ranks) * parallel.tensor, config.expert_shard_size(ranks) * parallel.expert)


def local_part(tensor: Tensor) -> tuple[Tensor, Box]:
    """This rank's values, and where they lie in the whole."""
    if not isinstance(tensor, DTensor):
        return tensor, whole_box(tensor.shape)
    [chunk] = tensor.__create_chunk_list__()
    return tensor.to_local(), tuple(slice(at, at + size) for at, size in zip(chunk.offsets, chunk.sizes, strict=True))


def checkpoint_activations(packed_model: PackedModel) -> None:
    """Recompute each layer in backward. transformers' own switch needs training mode, which turns dropout on."""
    for layer in layers_of(packed_model.model):
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The second forward must see the pack of the first.
    return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reshard(packed_model: PackedModel) -> None:
    """Free the root's gathered weights, which FSDP keeps after a forward with no backward."""
    for module in packed_model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def layers_of(model: Any) -> list[nn.Module]:
    """The language model's."""
    declared, skipped = model._no_split_modules or (), towers(model)

    def outermost(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_layer = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in declared
            if is_layer and isinstance(module, nn.ModuleList):
                yield child
            elif child not in skipped:
                yield from outermost(child)

    return list(outermost(model))


@cache
def _mesh(device_type: str, shards: int, axis: str, size: int) -> DeviceMesh:
    sizes = {"copy": dist.get_world_size() // (shards * size), "shard": shards, axis: size}
    sizes = {name: own for name, own in sizes.items() if own > 1 or name == "shard"}
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _without_padding(ranks: int, parameter: Any) -> Shard | None:
    """FSDP pads the first axis to a multiple of the ranks, which for a few stacked experts multiplies their size."""
    even = [axis for axis, size in enumerate(parameter.shape) if size % ranks == 0]
    return Shard(even[0]) if parameter.ndim == 3 and even else None


def _shard(
    units: list[nn.Module],
    mesh: DeviceMesh,
    placement: Callable[[int, Any], Shard | None],
    dtype: torch.dtype,
    device: torch.device,
    offload: bool,
) -> None:
    storage = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    data = mesh[("copy", "shard") if "copy" in (mesh.mesh_dim_names or ()) else "shard"]
    place = partial(placement, data.shape[-1])
    for module in units:
        sharded = fully_shard(module, mesh=data, mp_policy=precision, offload_policy=storage, shard_placement_fn=place)
        # The loss weights already hold the normalisation, so ranks add up their gradients.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        # An expert may get no token on one rank. torch 2.11 lacks the setting.
        if hasattr(sharded, "set_reduce_scatter_unused_params"):
            sharded.set_reduce_scatter_unused_params(True, recurse=False)
