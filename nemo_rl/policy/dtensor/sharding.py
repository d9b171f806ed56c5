"""Loading a model into FSDP2 shards."""

import logging
from collections.abc import Callable, Iterator
from contextvars import copy_context
from functools import cache, partial
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils.checkpoint import checkpoint
from transformers import GradientCheckpointingLayer

from nemo_rl.nn import memory, pretrained
from nemo_rl.nn.experts import expert_layers, group_experts, obey_replay
from nemo_rl.nn.kernels.table import PLAIN, Kernels
from nemo_rl.nn.lora import with_adapter
from nemo_rl.nn.reward_head import add_score_head, initial_score
from nemo_rl.nn.towers import towers
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.expert_parallel import even_shard, spread_experts
from nemo_rl.policy.dtensor.fp8 import convert_to_fp8
from nemo_rl.policy.dtensor.fusing import fuse
from nemo_rl.policy.dtensor.lone_rank import copy_to
from nemo_rl.policy.dtensor.scorer import Scorer
from nemo_rl.policy.dtensor.tensor_parallel import TensorParallel

# torch warns of rounding whenever `whole` takes two collectives, but a gather is exact.
logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

# A lone rank keeps a copy of the trained weights through a pass. It may take this share of the memory.
COPY_SHARE = 1 / 16


class PretrainedLoader:
    """Makes sharded copies of a pretrained model. Only rank 0 reads it, into host memory; the others keep shards."""

    def __init__(self, policy: PolicyConfig, device: torch.device, seed: int) -> None:
        self.policy, self.device, self.config = policy, device, pretrained.load_config(policy.model_name)
        self._source = pretrained.load_model(policy.model_name, torch.float32) if dist.get_rank() == 0 else None
        self.fingerprint = "" if self._source is None else pretrained.fingerprint(self._source.parameters())
        if self._source is not None and policy.lora.enabled:
            with_adapter(self._source, policy.lora, seed)
        if self._source is not None and policy.has_score_head:
            add_score_head(self._source, initial_score(policy.model_name, seed))

    def scorer(
        self, dtype: torch.dtype, trainable: bool, split: bool = True, fp8: bool = True, kernels: Kernels = PLAIN
    ) -> Scorer:
        """Make a copy that computes in `dtype`, with float32 master weights for whatever is trained.

        Tensor and expert parallelism and FP8, if the config has them, can be left out. The copy stays in eval
        mode: dropout would make the gradient depend on the layout.
        """
        parallel, offload = self.policy.parallelism, self.policy.dtensor_cfg.cpu_offload
        source = self._source if self._does_without_fsdp(dtype, trainable) else None
        model: Any = copy_to(source, self.device, dtype, trainable) if source else self._skeleton(dtype, trainable)
        if fp8 and parallel.fp8:
            convert_to_fp8(model, parallel.tensor, self.device)
        if kernels.are_fused and not self.policy.compile:  # the compiler fuses the layers itself
            fuse(model, kernels)
        group_experts(model)
        if self.policy.router_replay.enabled:
            obey_replay(model)
        if source:
            return Scorer(model, self.device, kernels=kernels, cast_to=dtype).eval()

        mesh, splitter = _mesh(self.device.type, "tensor", parallel.tensor if split else 1), None
        shard = partial(_shard, dtype=dtype, device=self.device, offload=offload)
        if mesh.ndim > 1:
            splitter = TensorParallel(model, layers_of(model), mesh["tensor"], parallel.sequence)
        scorer = Scorer(model, self.device, splitter, kernels).eval()
        if split and parallel.expert > 1:
            by_expert = _mesh(self.device.type, "expert", parallel.expert)
            spread_experts(model, by_expert["expert"])
            shard(expert_layers(model), by_expert["data"], placement=partial(even_shard, by_expert["data"].size()))
        # Embedding and head both belong to the root, which keeps a tie between them. A tower is never gathered.
        unused = [tower for tower in towers(model) if not isinstance(tower, nn.ModuleList | nn.ModuleDict)]
        shard([*unused, *layers_of(model), scorer], mesh["data"])
        scorer.to_empty(device="cpu" if offload else self.device)
        for module in scorer.modules():  # FSDP moves only parameters to the GPU and back
            module._buffers |= {name: own.to(self.device) for name, own in module.named_buffers(recurse=False)}
        _fill(model, self._source, self.device)
        return scorer

    def _does_without_fsdp(self, dtype: torch.dtype, trainable: bool) -> bool:
        if self._source is None or dist.get_world_size() > 1 or self.policy.dtensor_cfg.cpu_offload:
            return False
        copied = sum(own.numel() for own in self._source.parameters() if own.requires_grad and own.dtype != dtype)
        return not trainable or copied * dtype.itemsize <= COPY_SHARE * memory.total_bytes(self.device)

    def _skeleton(self, dtype: torch.dtype, trainable: bool) -> nn.Module:
        model = pretrained.skeleton(self.config)
        if self.policy.lora.enabled:
            with torch.device("meta"):
                with_adapter(model, self.policy.lora)
        if self.policy.has_score_head:
            add_score_head(model)
        _match_parameters(model, self._source, dtype, trainable)
        return model


def checkpoint_activations(scorer: Scorer) -> None:
    """Recompute each layer in backward. transformers' own switch needs training mode, which turns dropout on."""
    for layer in layers_of(scorer.model):
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # The second forward must see the pack of the first.
    return checkpoint(partial(copy_context().run, forward, **kwargs), *args, use_reentrant=False)


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def reshard(scorer: Scorer) -> None:
    """Free the root's gathered weights, which FSDP keeps after a forward with no backward."""
    for module in scorer.modules():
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


def _match_parameters(model: nn.Module, source: nn.Module | None, dtype: torch.dtype, trainable: bool) -> None:
    """Tie and freeze `model`'s parameters as in rank 0's `source`, which overrules a config that ties unequal ones."""
    message: list[dict[str, tuple[str, bool]]] = [{}]
    if source is not None:
        first = {parameter: name for name, parameter in source.named_parameters()}
        message = [{name: (first[p], p.requires_grad) for name, p in source.named_parameters(remove_duplicate=False)}]
    dist.broadcast_object_list(message, src=0)
    parameters: dict[str, nn.Parameter] = {}
    for name, (first_name, requires_grad) in message[0].items():
        trained = requires_grad and trainable
        empty = torch.empty_like(model.get_parameter(name), dtype=torch.float32 if trained else dtype)
        owner, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(owner), attribute, parameters.setdefault(first_name, nn.Parameter(empty, trained)))


@cache
def _mesh(device_type: str, axis: str, size: int) -> DeviceMesh:
    shape = (dist.get_world_size() // size, size)[: 1 + (size > 1)]
    return init_device_mesh(device_type, shape, mesh_dim_names=("data", axis)[: len(shape)])


def _shard(
    units: list[nn.Module],
    mesh: DeviceMesh,
    dtype: torch.dtype,
    device: torch.device,
    offload: bool,
    placement: Any = None,
) -> None:
    storage = CPUOffloadPolicy(pin_memory=device.type == "cuda") if offload else OffloadPolicy()
    precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
    for module in units:
        sharded = fully_shard(
            module, mesh=mesh, mp_policy=precision, offload_policy=storage, shard_placement_fn=placement
        )
        # The loss weights already hold the normalisation, so ranks add up their gradients.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        # An expert may get no token on one rank. torch 2.11 lacks the setting.
        if hasattr(sharded, "set_reduce_scatter_unused_params"):
            sharded.set_reduce_scatter_unused_params(True, recurse=False)


@torch.no_grad()
def _fill(model: nn.Module, source: nn.Module | None, device: torch.device) -> None:
    values = dict(chain(source.named_parameters(), source.named_buffers(remove_duplicate=False))) if source else {}
    for name, target in chain(model.named_parameters(), model.named_buffers()):
        full = torch.empty(target.shape, dtype=target.dtype, device=device)
        if source is not None:
            full.copy_(values[name])
        dist.broadcast(full, src=0)
        if isinstance(target, DTensor):
            shards = distribute_tensor(full, target.device_mesh, target.placements, src_data_rank=None)
            target.to_local().copy_(shards.to_local())
        else:
            target.copy_(full)
