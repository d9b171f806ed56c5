"""Dividing a transformers model among the ranks with FSDP2, after any tensor or expert parallelism.

`loader.py` calls `shard_model`. The other functions help the worker to handle sharded tensors.
"""

from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import cache, partial
from math import lcm
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from nemo_rl.compat import fsdp
from nemo_rl.compat.transformers_model_files import layer_class_names
from nemo_rl.nn.experts import expert_layers
from nemo_rl.nn.kernels.table import Kernels
from nemo_rl.nn.towers import towers
from nemo_rl.nn.weight_files import Box, whole_box
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.expert_parallel import distribute_experts, even_placement
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.tensor_parallel import TensorParallel, check_splittable

fsdp.silence_redistribute_warning()


def shard_model(
    model: Any,
    config: PolicyConfig,
    dtype: torch.dtype,
    device: torch.device,
    kernels: Kernels,
    model_parallel: bool,
    runs_towers: bool = False,
) -> PackedModel:
    """Shard a model that is on the meta device, and allocate this rank's shards, uninitialised.

    Without `model_parallel`, the config's tensor and expert parallelism are left out, and FSDP uses their ranks too.
    With `runs_towers`, a forward gathers the towers too.
    """
    parallel = config.parallelism
    world_size = dist.get_world_size()
    cpu_offload = config.dtensor_cfg.cpu_offload
    fsdp_settings = {
        "mp_policy": MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False),
        "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda") if cpu_offload else OffloadPolicy(),
    }

    tensor_size = parallel.tensor if model_parallel else 1
    num_shards = config.dtensor_cfg.shard_size(world_size) * parallel.tensor // tensor_size
    mesh = _mesh(device.type, num_shards, "tensor", tensor_size)
    tensor_parallel = None
    if tensor_size > 1:
        check_splittable(layers_of(model), config.parallel_keys["tensor"])
        tensor_parallel = TensorParallel(model, layers_of(model), mesh["tensor"], parallel.sequence)
    packed_model = PackedModel(model, device, tensor_parallel, kernels)

    if model_parallel and parallel.expert > 1:
        num_expert_shards = config.dtensor_cfg.expert_shard_size(world_size)
        expert_mesh = _mesh(device.type, num_expert_shards, "expert", parallel.expert)
        distribute_experts(model, expert_mesh["expert"])
        expert_placement = partial(even_placement, num_shards=num_expert_shards, key=config.parallel_keys["expert"])
        _apply_fsdp(expert_layers(model), expert_mesh, expert_placement, fsdp_settings)

    # A vision or audio tower is an FSDP unit that never runs, and so is never gathered: see `pass_images.py`. One that
    # does run cannot be a unit, because transformers returns no hidden states from a class that FSDP has wrapped.
    # The embedding and the head both belong to the root unit, so that tied weights stay tied.
    idle_towers = [] if runs_towers else towers(model)
    tower_units = [tower for tower in idle_towers if not isinstance(tower, nn.ModuleList | nn.ModuleDict)]
    placement = partial(_placement_without_padding, num_shards=num_shards)
    _apply_fsdp([*tower_units, *layers_of(model), packed_model], mesh, placement, fsdp_settings)
    return packed_model.to_empty(device="cpu" if cpu_offload else device)


def ranks_per_replica(config: PolicyConfig) -> int:
    """How many consecutive ranks hold one whole copy of the model between them."""
    parallel = config.parallelism
    world_size = dist.get_world_size()
    dense_ranks = config.dtensor_cfg.shard_size(world_size) * parallel.tensor
    expert_ranks = config.dtensor_cfg.expert_shard_size(world_size) * parallel.expert
    return lcm(dense_ranks, expert_ranks)


def local_part(tensor: Tensor) -> tuple[Tensor, Box]:
    """This rank's shard of a tensor, and where it lies in the whole. A plain tensor is its only shard."""
    if not isinstance(tensor, DTensor):
        return tensor, whole_box(tensor.shape)
    return tensor.to_local(), fsdp.shard_slices(tensor)


def whole(tensor: Tensor) -> Tensor:
    """Gather a sharded tensor, which the ranks of its mesh must do together. A plain tensor is returned as it is."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reshard(packed_model: PackedModel) -> None:
    """Free the gathered weights that FSDP keeps after a forward with no backward."""
    for unit in fsdp.units(packed_model):
        unit.reshard()


def checkpoint_activations(packed_model: PackedModel) -> None:
    """Recompute each layer in backward. transformers' switch for this needs training mode, which turns dropout on."""
    for layer in layers_of(packed_model.model):
        layer.forward = partial(_run_checkpointed, layer.forward)


def layers_of(model: Any) -> list[nn.Module]:
    """The decoder layers of a transformers model, without those of its vision or audio towers."""
    layer_classes = layer_class_names(model)
    skipped = towers(model)

    def outermost_layers(module: nn.Module) -> Iterator[nn.Module]:
        for child in module.children():
            is_layer = isinstance(child, GradientCheckpointingLayer) or type(child).__name__ in layer_classes
            if is_layer and isinstance(module, nn.ModuleList):
                yield child
            elif child not in skipped:
                yield from outermost_layers(child)

    return list(outermost_layers(model))


def _run_checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The recomputation must see the context variables of the first forward, such as the current pack.
    forward_in_context = partial(copy_context().run, forward, **kwargs)
    return checkpoint(forward_in_context, *args, use_reentrant=False)


@cache
def _mesh(device_type: str, num_shards: int, inner_axis: str, inner_size: int) -> DeviceMesh:
    """All ranks as the axes "replica", "shard" and `inner_axis`. An axis of size 1 is dropped, except "shard"."""
    num_replicas = dist.get_world_size() // (num_shards * inner_size)
    sizes = {"replica": num_replicas, "shard": num_shards, inner_axis: inner_size}
    sizes = {axis: size for axis, size in sizes.items() if size > 1 or axis == "shard"}
    return init_device_mesh(device_type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _placement_without_padding(parameter: Any, num_shards: int) -> Shard | None:
    """For stacked experts, the first axis that shards evenly. Otherwise None, which is FSDP's default.

    FSDP pads the first axis to a multiple of the number of shards, which would multiply the size of a few experts.
    """
    even_axes = [axis for axis, size in enumerate(parameter.shape) if size % num_shards == 0]
    return Shard(even_axes[0]) if parameter.ndim == 3 and even_axes else None


def _apply_fsdp(
    modules: list[nn.Module], mesh: DeviceMesh, placement: Callable[[Any], Shard | None], settings: dict[str, Any]
) -> None:
    """Make each module an FSDP unit. `settings` are further arguments of `fully_shard`."""
    has_replicas = "replica" in (mesh.mesh_dim_names or ())
    data_mesh = mesh["replica", "shard"] if has_replicas else mesh["shard"]
    for module in modules:
        unit = fully_shard(module, mesh=data_mesh, shard_placement_fn=placement, **settings)
        # The loss weights already hold the normalisation, so ranks sum their gradients and do not average them.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        fsdp.reduce_unused_parameters(unit)
