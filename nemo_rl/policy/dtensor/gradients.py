"""When FSDP adds up the ranks' gradients, their norm, and dropping those of a failed pass."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from nemo_rl.nn import memory
from nemo_rl.policy.config import PolicyConfig
from nemo_rl.policy.dtensor.packed_model import PackedModel
from nemo_rl.policy.dtensor.sharding import whole

# Reducing once per step keeps every gradient whole until then. It may take this share of a rank's memory.
WHOLE_GRADIENTS_SHARE = 1 / 8


def can_reduce_once(scorer: PackedModel, config: PolicyConfig) -> bool:
    """Whether to keep whole gradients until the last microbatch. All ranks must call it, and get one answer."""
    tensor = config.parallelism.tensor
    if dist.get_world_size() == tensor or config.dtensor_cfg.cpu_offload:
        return False
    total = torch.tensor(memory.total_bytes(scorer.device), device=scorer.device)
    dist.all_reduce(total, dist.ReduceOp.MIN)
    needed = 4 * sum(parameter.numel() for parameter in scorer.parameters() if parameter.requires_grad) / tensor
    return needed <= WHOLE_GRADIENTS_SHARE * total.item()


def reducing_once[T](scorer: Any, items: Sequence[T], keeps_whole: bool) -> Iterator[T]:
    """Yield the microbatches. Only after the last do copies add up their gradients, and with `keeps_whole` shards."""
    if len(items) > 1:
        for unit in _units(scorer):  # torch 2.14's FSDP fails to put off the reduction of one that never ran, a tower
            if any(parameter.requires_grad for parameter in _own_parameters(unit)):
                (unit.set_requires_gradient_sync if keeps_whole else unit.set_requires_all_reduce)(False, recurse=False)
        hooks = [unit.register_forward_pre_hook(_start_at_zero) for unit in _units(scorer) if keeps_whole]
        yield items[0]
        for hook in hooks:
            hook.remove()
        yield from items[1:-1]
    for unit in _units(scorer):
        unit.set_requires_gradient_sync(True, recurse=False)
    yield from items[-1:]


def total_norm(gradients: Sequence[Tensor], device: torch.device) -> float:
    by_mesh: dict[object, list[Tensor]] = {}  # experts may have a mesh of their own
    for gradient in gradients:
        by_mesh.setdefault(getattr(gradient, "device_mesh", None), []).append(gradient)
    norms = [whole(torch.nn.utils.get_total_norm(own).to(device)) for own in by_mesh.values()]
    return torch.stack(norms).norm().item()


def abandon_pass(scorer: Any) -> bool:
    """Reset FSDP's state after an exception in a pass. Return False under torch 2.11, which has no call for it."""
    if not isinstance(scorer, FSDPModule):
        return True
    if not hasattr(scorer, "reset_iter_state"):
        return False
    scorer.reset_iter_state()
    for unit in _units(scorer):  # its whole parameters may still hold gradients
        unit.unshard()
        for parameter in _own_parameters(unit):
            parameter.grad = None
        unit.reshard()
    return True


def _start_at_zero(unit: nn.Module, _: object) -> None:
    """Give each parameter a gradient: torch 2.14's FSDP upcasts unreduced ones, and refuses an unused one's dtype."""
    for parameter in _own_parameters(unit):
        if parameter.requires_grad and parameter.grad is None and parameter.dtype != torch.float32:
            parameter.grad = torch.zeros_like(parameter)


def _units(scorer: Any) -> list[Any]:
    return [module for module in scorer.modules() if isinstance(module, FSDPModule)]


def _own_parameters(module: nn.Module) -> Iterator[nn.Parameter]:
    yield from module.parameters(recurse=False)
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _own_parameters(child)
